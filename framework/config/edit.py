"""Compares two runs' settings, and writes settings back into a user's YAML file."""

import codecs
import json
import math
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from framework.config.fields import KeyPath, Section, dotted, format_value
from framework.config.schema import BUILT_IN_CALLBACKS, Config
from framework.config.secrets import as_variables, without_secrets
from framework.config.yaml_io import (
    ConfigProblem,
    Document,
    Origin,
    UnreadableError,
    encoding_of,
    plain_scalar,
    read_text,
)
from framework.host.errors import InputError
from framework.host.files import write_atomically

Value = bool | int | str | None
# PyYAML stops at these, which our reader takes. One character each, so that no position moves.
_MASKED = re.compile("[\t\x1a\udc80-\udcff]")

LENGTH = ("training.epochs", "training.max_steps")
_KEPT_UNDER_AUTO = "training.precision", "training.sync_batch_norm"
_NOT_SET = "not set"


def write_settings(path: Path, section: KeyPath, values: Mapping[str, Value]) -> None:
    """Set keys of one section. Unless the result reads back as that change alone, the file stays."""
    expected = _with(_settings_in(path), section, values)
    if not os.access(path, os.W_OK):
        raise InputError(f"{path}: is read-only, so it was left as it is.")
    raw = path.read_bytes()
    codec = encoding_of(raw).removesuffix("-sig")
    if codec in ("utf-16", "utf-32"):
        # These keep the mark as a character.
        codec += "-le" if raw.startswith(codecs.BOM_UTF16_LE) else "-be"
    refusal = InputError(f"{path}: can't be edited without changing other settings, so it was left as it is.")
    try:
        text = raw.decode(codec, "surrogateescape")
        for key, value in values.items():
            text = _set(text, (*section, key), format_yaml_value(value))
        edited = text.encode(codec, "surrogateescape")
    except (yaml.YAMLError, UnicodeError):
        raise refusal from None
    # A link stays a link.
    with write_atomically(path.resolve()) as file:
        file.write(edited)
        file.flush()
        written = None
        with suppress(InputError):
            written = _settings_in(Path(file.name))
        if _canonical(written) != _canonical(expected):
            raise refusal
        with suppress(OSError):
            shutil.copymode(path, file.name)


def format_yaml_value(value: Value) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _settings_in(path: Path) -> dict[Any, Any]:
    faults: list[ConfigProblem] = []
    data = None
    with suppress(UnreadableError):
        data = Document(read_text(path), Origin(path), faults).data
    if faults or not isinstance(data, dict | None):
        raise InputError("\n".join(map(str, faults)) or f"{path}: must hold lines of `key: value`.")
    return data or {}


def _with(data: Any, section: KeyPath, values: Mapping[str, Value]) -> dict[Any, Any]:
    own = data if isinstance(data, dict) else {}
    return {**own, **({section[0]: _with(own.get(section[0]), section[1:], values)} if section else values)}


def _canonical(data: Any) -> str:
    """For ==, true is 1 and a NaN is not itself."""
    return yaml.safe_dump(data)


class _Alias(Node):
    """Its value is the node that it stands for."""


class _Loader(yaml.BaseLoader):
    """PyYAML's own gives an alias the anchor's node, and so the anchor's position."""

    def __init__(self, text: str) -> None:
        super().__init__(_MASKED.sub(" ", text))
        self.aliases: list[_Alias] = []

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        marks = event.start_mark, event.end_mark
        node = super().compose_node(parent, index)
        if not isinstance(event, yaml.AliasEvent):
            return node
        self.aliases.append(_Alias("", node, *marks))
        return self.aliases[-1]


def _set(text: str, path: KeyPath, value: str) -> str:
    """Follows `path`. Where a node on it is shared, the sharing is undone and it starts again."""
    loader, roots = _Loader(text), []
    while loader.check_node():
        roots.append(loader.get_node())
    node: Any = next((root for root in roots if root and root.value != ""), None)
    if node is None:
        end = roots[0].end_mark.index - 1 if roots and roots[0] else len(text.removesuffix("\x1a"))
        return _add_lines(text, end, 0, path, value)
    parent = key = None
    for depth in range(len(path) + 1):
        if sharers := [alias for alias in loader.aliases if alias.value is node]:
            for alias in reversed(sharers):
                text = _replaced(text, alias, _flow(node))
            return _set(text, path, value)
        if rest := path[depth:]:
            if isinstance(node, _Alias) and isinstance(node.value, MappingNode):
                alias_text = text[node.start_mark.index : node.end_mark.index]
                return _set(_replaced(text, node, f"{{<<: {alias_text}}}"), path, value)
            if isinstance(node, MappingNode):
                if pair := next((pair for pair in node.value if pair[0].value == rest[0]), None):
                    parent, (key, node) = node, pair
                    continue
                # A key of its own hides all that << gave under that name.
                if rest[1:] and isinstance(inherited := _merged(node, rest[0]), MappingNode):
                    return _set(_add(text, node, rest[:1], _flow(inherited)), path, value)
                return _add(text, node, rest, value)
            if node.value == "" and key and parent and not parent.flow_style:
                return _add_lines(text, node.end_mark.index, key.start_mark.column + 2, rest, value)
        break
    return _replaced(text, node, _nested(rest, value))


def _merged(node: Node, key: str) -> Node | None:
    """The value of `key` in a mapping, or in what it merges."""
    if isinstance(node, _Alias):
        return _merged(node.value, key)
    sources = node.value
    if isinstance(node, MappingNode):
        if own := next((value for name, value in node.value if name.value == key), None):
            found: Node = own.value if isinstance(own, _Alias) else own
            return found
        sources = [value for name, value in node.value if name.value == "<<"]
    return next(filter(None, (_merged(source, key) for source in sources)), None)


def _add(text: str, mapping: MappingNode, path: KeyPath, value: str) -> str:
    if not mapping.flow_style:
        return _add_lines(text, _end_of(mapping), mapping.value[0][0].start_mark.column, path, value)
    at = mapping.value[-1][1].end_mark.index if mapping.value else mapping.end_mark.index - 1
    return f"{text[:at]}{', ' * bool(mapping.value)}{_nested(path, value)[1:-1]}{text[at:]}"


def _end_of(node: Any) -> int:
    """A block's own mark lies past the comments that follow it, and those belong to what comes next."""
    if isinstance(node, MappingNode | SequenceNode) and not node.flow_style:
        return _end_of(node.value[-1][1] if isinstance(node, MappingNode) else node.value[-1])
    # Text after | or > ends with its line.
    return int(node.end_mark.index) - (getattr(node, "style", None) in ("|", ">"))


def _add_lines(text: str, after: int, indent: int, path: KeyPath, value: str) -> str:
    """Below the line that holds the position `after`."""
    newline = found[0] if (found := re.search("\r\n?|\n", text)) else "\n"
    lines = newline.join(f"{' ' * (indent + 2 * depth)}{key}:" for depth, key in enumerate(path))
    if end := re.compile("\r\n?|\n").search(text, after):
        return f"{text[: end.end()]}{lines} {value}{newline}{text[end.end() :]}"
    body = text.removesuffix("\x1a")
    is_open = body.lstrip("\ufeff")[-1:] not in ("", "\r", "\n")
    return f"{body}{newline * is_open}{lines} {value}{newline}{text[len(body) :]}"


def _replaced(text: str, node: Node, new: str) -> str:
    before = text[: node.start_mark.index]
    if node.start_mark.index == node.end_mark.index:
        new = f" {new}" if before.endswith(":") else f": {new}"
    return f"{before}{new}{text[node.end_mark.index :]}"


def _nested(path: KeyPath, value: str) -> str:
    return f"{{{path[0]}: {_nested(path[1:], value)}}}" if path else value


def _flow(node: Node) -> str:
    """On one line. From the nodes and not their values, as a folder named 007 must not become 7."""
    if isinstance(node, _Alias):
        return _flow(node.value)
    if isinstance(node, MappingNode):
        return f"{{{', '.join(f'{_flow(key)}: {_flow(value)}' for key, value in node.value)}}}"
    if isinstance(node, SequenceNode):
        return f"[{', '.join(map(_flow, node.value))}]"
    assert isinstance(node, ScalarNode)
    if not node.style and (
        not isinstance(plain_scalar(node.value), str) or re.fullmatch(r"[\w./<]+", node.value)
    ):
        return node.value or "null"
    return json.dumps(node.value) if "\n" in node.value else "'" + node.value.replace("'", "''") + "'"


class Change(NamedTuple):
    key: str
    before: Any
    now: Any

    def __str__(self) -> str:
        before, now = (
            value if value is _NOT_SET else format_value(value) for value in (self.before, self.now)
        )
        return f"{self.key}: {before} before, {now} now"

    @property
    def lengthens(self) -> bool:
        return self.key in LENGTH and (self.now or math.inf) > (self.before or math.inf)


def stored_form(config: Config) -> dict[str, Any]:
    """Every setting, with a variable in place of each secret."""
    return dict(as_variables(config.model_dump(), config._origins.variables))


def settings_of(config: Config) -> dict[str, Any]:
    """The stored form, as strict JSON would give it back."""
    return dict(json.loads(json.dumps(stored_form(config), default=str), parse_constant=str))


def diff_settings(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[Change]:
    """Both are what `settings_of` gave. A setting that is newer than `before` had its default."""
    found = _in_section(Config, (), without_secrets(before), without_secrets(now))
    return [change for change in found if not _is_harmless(change)]


def _in_section(section: type[Section], path: KeyPath, before: Any, now: Any) -> Iterator[Change]:
    for name, field in section.model_fields.items():
        marks = field.json_schema_extra if isinstance(field.json_schema_extra, dict) else {}
        if marks.get("x-setting") == "platform":
            continue
        old = before.get(name, {} if field.default_factory else field.default)
        inner, new = section.subsection(name), now[name]
        if inner and isinstance(old, dict) and isinstance(new, dict):
            yield from _in_section(inner, (*path, name), old, new)
        else:
            yield from _in_value((*path, name), old, new)


def _in_value(path: KeyPath, before: Any, now: Any) -> Iterator[Change]:
    if path == ("callbacks",):
        reporting = {one["name"] for one in (*before, *now) if not one.get("changes_result", True)}
        old, own = (_deciding(callbacks, {*BUILT_IN_CALLBACKS, *reporting}) for callbacks in (before, now))
        before, now = list(old.values()), list(own.values())
        if len(before) == len(now):
            before, now = dict(zip(own, before, strict=True)), own
    if isinstance(before, dict) and isinstance(now, dict):
        for name in {**before, **now}:
            yield from _in_value((*path, name), before.get(name, _NOT_SET), now.get(name, _NOT_SET))
    elif before != now:
        yield Change(dotted(path), before, now)


def _deciding(callbacks: list[dict[str, Any]], reporting: set[str]) -> dict[int, Any]:
    numbered = ((place, one) for place, one in enumerate(callbacks) if one["name"] not in reporting)
    return {place: {"name": one["name"], "args": one["args"]} for place, one in numbered}


def _is_harmless(change: Change) -> bool:
    key, before, now = change
    if key == "data.args.root" or (key in _KEPT_UNDER_AUTO and "auto" in (before, now)):
        return True
    if not (isinstance(before, str) and isinstance(now, str)):
        return False
    if key == "model.weights":
        # Every run has a checkpoints/best.pt.
        ends = zip(PureWindowsPath(before).parts[:-4:-1], PureWindowsPath(now).parts[:-4:-1], strict=False)
        return all(old == new for old, new in ends) and _has_moved(before, now)
    (old_file, _, old_name), (new_file, _, new_name) = before.rpartition(":"), now.rpartition(":")
    return old_file.endswith(".py") and old_name == new_name and _has_moved(old_file, new_file)


def _has_moved(before: str, now: str) -> bool:
    """The same file, seen from another folder or machine; not a second file of that name."""
    if PureWindowsPath(before).name.lower() != PureWindowsPath(now).name.lower():
        return False
    try:
        return os.path.samefile(before, now)  # noqa: PTH121
    except OSError:
        return True
