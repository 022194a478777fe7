"""Compares the settings of two runs, and edits settings in a user's YAML file while keeping its comments."""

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
from framework.config.yaml_io import ConfigProblem, plain_scalar, read_file
from framework.host.errors import InputError
from framework.host.files import write_atomically

Value = bool | int | str | None
# Our reader accepts these characters, but PyYAML does not. Each becomes a space, so no position moves.
_MASKED = re.compile("[\t\x1a\udc80-\udcff]")

# The settings that decide how long a run is.
RUN_LENGTH_KEYS = ("training.epochs", "training.max_steps")
# For these, `auto` means that a resumed run keeps the value that it had.
_KEPT_UNDER_AUTO = "training.precision", "training.sync_batch_norm"
_NOT_SET = "not set"


# --- Comparing settings ---
def stored_form(config: Config) -> dict[str, Any]:
    """Every setting as a run folder stores it: with an environment variable in place of each secret."""
    return dict(as_variables(config.model_dump(), config._origins.variables))


def settings_of(config: Config) -> dict[str, Any]:
    """`stored_form` after a round trip through strict JSON, so that it compares with a stored one."""
    return dict(json.loads(json.dumps(stored_form(config), default=str), parse_constant=str))


class Change(NamedTuple):
    """A setting that differs between two configs."""

    key: str
    before: Any
    now: Any

    def __str__(self) -> str:
        before = _NOT_SET if self.before is _NOT_SET else format_value(self.before)
        now = _NOT_SET if self.now is _NOT_SET else format_value(self.now)
        return f"{self.key}: {before} before, {now} now"

    @property
    def lengthens(self) -> bool:
        """Whether it only makes the run longer."""
        return self.key in RUN_LENGTH_KEYS and (self.now or math.inf) > (self.before or math.inf)


def diff_settings(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[Change]:
    """The experiment settings that differ between two results of `settings_of`.

    A setting that `before` lacks did not exist yet, and counts as having had its default.
    """
    found = _diff_section(Config, (), without_secrets(before), without_secrets(now))
    return [change for change in found if not _is_harmless(change)]


def _diff_section(section: type[Section], path: KeyPath, before: Any, now: Any) -> Iterator[Change]:
    for name, field in section.model_fields.items():
        if field.json_schema_extra == {"x-setting": "platform"}:
            continue
        old = before.get(name, {} if field.default_factory else field.default)
        inner, new = section.subsection(name), now[name]
        if inner and isinstance(old, dict) and isinstance(new, dict):
            yield from _diff_section(inner, (*path, name), old, new)
        else:
            yield from _diff_value((*path, name), old, new)


def _diff_value(path: KeyPath, before: Any, now: Any) -> Iterator[Change]:
    if path == ("callbacks",):
        reporting = {one["name"] for one in (*before, *now) if not one.get("changes_result", True)}
        reporting |= BUILT_IN_CALLBACKS.keys()
        old, new = _result_changing(before, reporting), _result_changing(now, reporting)
        before, now = list(old.values()), list(new.values())
        # Compare equally many one by one, under their present indices.
        if len(before) == len(now):
            before, now = dict(zip(new, before, strict=True)), new
    if isinstance(before, dict) and isinstance(now, dict):
        for name in {**before, **now}:
            yield from _diff_value((*path, name), before.get(name, _NOT_SET), now.get(name, _NOT_SET))
    elif before != now:
        yield Change(dotted(path), before, now)


def _result_changing(callbacks: list[dict[str, Any]], reporting: set[str]) -> dict[int, Any]:
    """The name and args of each callback that does more than report, by its index."""
    numbered = ((place, one) for place, one in enumerate(callbacks) if one["name"] not in reporting)
    return {place: {"name": one["name"], "args": one["args"]} for place, one in numbered}


def _is_harmless(change: Change) -> bool:
    key, before, now = change
    if key == "data.args.root" or (key in _KEPT_UNDER_AUTO and "auto" in (before, now)):
        return True
    if not (isinstance(before, str) and isinstance(now, str)):
        return False
    if key == "model.weights":
        # Compare the last three parts, since every run has a checkpoints/best.pt.
        ends = zip(PureWindowsPath(before).parts[:-4:-1], PureWindowsPath(now).parts[:-4:-1], strict=False)
        return all(old == new for old, new in ends) and _has_moved(before, now)
    (old_file, _, old_name), (new_file, _, new_name) = before.rpartition(":"), now.rpartition(":")
    return old_file.endswith(".py") and old_name == new_name and _has_moved(old_file, new_file)


def _has_moved(before: str, now: str) -> bool:
    """Whether both paths may be one file, seen from another folder or machine."""
    if PureWindowsPath(before).name.lower() != PureWindowsPath(now).name.lower():
        return False
    try:
        return os.path.samefile(before, now)  # noqa: PTH121
    except OSError:
        return True


# --- Editing a file ---
def write_settings(path: Path, section: KeyPath, values: Mapping[str, Value]) -> None:
    """Set keys in one section of a YAML file. If that would change anything else, raise and leave it."""
    expected = block = _read_settings(path)
    for key in section:
        if not isinstance(block.get(key), dict):
            block[key] = {}
        block = block[key]
    block.update(values)
    if not os.access(path, os.W_OK):
        raise InputError(f"{path}: is read-only, so it was left as it is.")
    raw = path.read_bytes()
    codec = json.detect_encoding(raw).removesuffix("-sig")
    if codec in ("utf-16", "utf-32"):
        # With an explicit byte order, the byte-order mark stays in the text and is written back.
        codec += "-le" if raw.startswith(codecs.BOM_UTF16_LE) else "-be"
    refusal = InputError(f"{path}: can't be edited without changing other settings, so it was left as it is.")
    try:
        text = raw.decode(codec, "surrogateescape")
        for key, value in values.items():
            text = _set(text, (*section, key), format_yaml_value(value))
        edited = text.encode(codec, "surrogateescape")
    except (yaml.YAMLError, UnicodeError):
        raise refusal from None
    # Resolve the path, so that a symbolic link is not replaced by a file.
    with write_atomically(path.resolve()) as file:
        file.write(edited)
        file.flush()
        written = None
        with suppress(InputError):
            written = _read_settings(Path(file.name))
        # Compare as text: with ==, true would equal 1, and NaN would differ from itself.
        if yaml.safe_dump(written) != yaml.safe_dump(expected):
            raise refusal
        with suppress(OSError):
            shutil.copymode(path, file.name)


def format_yaml_value(value: Value) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _read_settings(path: Path) -> dict[Any, Any]:
    problems: list[ConfigProblem] = []
    data = read_file(path, problems).data
    if problems:
        raise InputError("\n".join(map(str, problems)))
    return dict(data)


class _Alias(Node):
    """A use of an anchor, such as *base. Its `value` is the anchored node."""


class _Loader(yaml.BaseLoader):
    """Gives each alias a node with its own position. PyYAML returns the anchor's node instead."""

    def __init__(self, text: str) -> None:
        super().__init__(_MASKED.sub(" ", text))
        self.aliases: dict[Node, list[_Alias]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        marks = event.start_mark, event.end_mark
        node = super().compose_node(parent, index)
        if not isinstance(event, yaml.AliasEvent):
            return node
        alias = _Alias("", node, *marks)
        self.aliases.setdefault(node, []).append(alias)
        return alias


def _set(text: str, path: KeyPath, value: str) -> str:
    """Return `text` with `value` at `path`. A node on the way that aliases share is first unshared."""
    loader, roots = _Loader(text), []
    while loader.check_node():
        roots.append(loader.get_node())
    node: Any = next((root for root in roots if root and root.value != ""), None)
    if node is None:
        end = roots[0].end_mark.index - 1 if roots and roots[0] else len(text.removesuffix("\x1a"))
        return _add_lines(text, end, 0, path, value)
    # Go down as far as the file has the path. `rest` is the part that it lacks.
    parent, key, rest = None, None, path
    while rest and node not in loader.aliases and (entry := _entry(node, rest[0])):
        parent, (key, node), rest = node, entry, rest[1:]
    if node in loader.aliases:
        for alias in reversed(loader.aliases[node]):
            text = _replace_node(text, alias, _flow_style(node))
        return _set(text, path, value)
    if not rest:
        return _replace_node(text, node, value)
    if isinstance(node, _Alias) and isinstance(node.value, MappingNode):
        alias_text = text[node.start_mark.index : node.end_mark.index]
        return _set(_replace_node(text, node, f"{{<<: {alias_text}}}"), path, value)
    if isinstance(node, MappingNode):
        # A new key would hide the whole mapping that << gave under that name, so copy that first.
        if rest[1:] and isinstance(inherited := _inherited(node, rest[0]), MappingNode):
            return _set(_add(text, node, rest[:1], _flow_style(inherited)), path, value)
        return _add(text, node, rest, value)
    if node.value == "" and key and parent and not parent.flow_style:
        return _add_lines(text, node.end_mark.index, key.start_mark.column + 2, rest, value)
    return _replace_node(text, node, _nested(rest, value))


def _entry(node: Node, key: str) -> tuple[Node, Any] | None:
    """The nodes of `key` and its value, if `node` is a mapping that has this key itself."""
    entries = node.value if isinstance(node, MappingNode) else []
    return next((entry for entry in entries if entry[0].value == key), None)


def _inherited(node: Node, key: str) -> Any:
    """The node of `key`'s value in a mapping or in what it merges, or None."""
    if isinstance(node, _Alias):
        return _inherited(node.value, key)
    if entry := _entry(node, key):
        return entry[1].value if isinstance(entry[1], _Alias) else entry[1]
    sources = node.value
    if isinstance(node, MappingNode):
        sources = [value for name, value in node.value if name.value == "<<"]
    return next(filter(None, (_inherited(source, key) for source in sources)), None)


def _add(text: str, mapping: MappingNode, path: KeyPath, value: str) -> str:
    if not mapping.flow_style:
        return _add_lines(text, _end_of(mapping), mapping.value[0][0].start_mark.column, path, value)
    at = mapping.value[-1][1].end_mark.index if mapping.value else mapping.end_mark.index - 1
    return f"{text[:at]}{', ' * bool(mapping.value)}{_nested(path, value)[1:-1]}{text[at:]}"


def _end_of(node: Any) -> int:
    """Where a node's text ends. A block's end_mark lies past the comments that belong to the next one."""
    if isinstance(node, MappingNode | SequenceNode) and not node.flow_style:
        return _end_of(node.value[-1][1] if isinstance(node, MappingNode) else node.value[-1])
    # Text after | or > ends with its line.
    return int(node.end_mark.index) - (getattr(node, "style", None) in ("|", ">"))


def _add_lines(text: str, after: int, indent: int, path: KeyPath, value: str) -> str:
    """Insert `path: value` as indented lines, below the line that contains the position `after`."""
    newline = found[0] if (found := re.search("\r\n?|\n", text)) else "\n"
    lines = newline.join(f"{' ' * (indent + 2 * depth)}{key}:" for depth, key in enumerate(path))
    if end := re.compile("\r\n?|\n").search(text, after):
        return f"{text[: end.end()]}{lines} {value}{newline}{text[end.end() :]}"
    body = text.removesuffix("\x1a")
    is_open = body.lstrip("\ufeff")[-1:] not in ("", "\r", "\n")
    return f"{body}{newline * is_open}{lines} {value}{newline}{text[len(body) :]}"


def _replace_node(text: str, node: Node, new: str) -> str:
    before = text[: node.start_mark.index]
    if node.start_mark.index == node.end_mark.index:
        new = f" {new}" if before.endswith(":") else f": {new}"
    return f"{before}{new}{text[node.end_mark.index :]}"


def _nested(path: KeyPath, value: str) -> str:
    return f"{{{path[0]}: {_nested(path[1:], value)}}}" if path else value


def _flow_style(node: Node) -> str:
    """A node as one line. Built from nodes and not values, so that a folder named 007 does not become 7."""
    if isinstance(node, _Alias):
        return _flow_style(node.value)
    if isinstance(node, MappingNode):
        return f"{{{', '.join(f'{_flow_style(key)}: {_flow_style(value)}' for key, value in node.value)}}}"
    if isinstance(node, SequenceNode):
        return f"[{', '.join(map(_flow_style, node.value))}]"
    assert isinstance(node, ScalarNode)
    is_plain = not isinstance(plain_scalar(node.value), str) or re.fullmatch(r"[\w./<]+", node.value)
    if is_plain and not node.style:
        return node.value or "null"
    return json.dumps(node.value) if "\n" in node.value else "'" + node.value.replace("'", "''") + "'"
