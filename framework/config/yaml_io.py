"""Reads and writes YAML 1.2, and records the file and line of each key for error messages."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from framework.config.fields import CONTROL_CHARACTERS, KeyPath, dotted, look_alike_hint
from framework.config.secrets import names_a_secret
from framework.host.errors import HIDDEN, InputError, sanitize
from framework.host.files import local_path

# Limits that keep a wrong or hostile file from using up time or memory.
_MAX_BYTES = 1 << 20
_MAX_DEPTH = 32
_MAX_VALUES = 100_000
_MAX_CHARACTERS = 10_000_000
_MAX_REPAIRS = 200

# YAML 1.2's types. PyYAML follows 1.1, in which `no` is false and 1e-3 is a string.
_CORE_SCHEMA: list[tuple[str, Callable[[str], Any]]] = [
    (r"~|null|Null|NULL|", lambda _: None),
    (r"true|True|TRUE", lambda _: True),
    (r"false|False|FALSE", lambda _: False),
    (r"[-+]?[0-9]{1,4000}", int),
    (r"0o[0-7]+|0x[0-9a-fA-F]+", lambda text: int(text, 0)),
    (r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?", float),
    (r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)", lambda text: float(text.replace(".", ""))),
]
# Keys and values that suggest a Windows path, whose backslashes double quotes would turn into escapes.
_PATH_KEY = re.compile(
    r"(^|_)(path|dir|root|file|folder|source)s?($|_)|^(name|extends|sampler|collate|decode|device_transform)$"
)
_PATH_START = re.compile(r"[A-Za-z]:\\|\.{1,2}\\|~\\|.*\\.*\.[A-Za-z]\w{0,3}$")


@dataclass(frozen=True)
class Origin:
    """Where a setting was written: a file and line, or a command-line argument."""

    file: Path | None = None
    line: int = 0
    argument: str = ""
    # The scalar as it was typed, so that a folder named 007 does not become 7.
    text: str | None = None

    def __str__(self) -> str:
        if self.argument:
            key = self.argument.partition("=")[0]
            # Look for secret keys inside the value too, by pattern: it may not be valid YAML.
            is_secret = any(map(names_a_secret, re.findall(r"([\w-]{1,60})[\"' ]*[.=:]", self.argument)))
            return f"argument {key}={HIDDEN}" if is_secret else f"argument {self.argument}"
        return f"{self.file}:{self.line}" if self.line else str(self.file or "config")


@dataclass
class Origins:
    """Where each of a config's settings came from."""

    # No field is compared: two configs with the same settings are equal, wherever they came from.
    known: dict[KeyPath, Origin] = field(default_factory=dict, compare=False)
    # Base files first.
    files: list[Path] = field(default_factory=list, compare=False)
    # The settings that a sweep or a flag such as --no-augment has set.
    varied: set[str] = field(default_factory=set, compare=False)
    # The environment variable that a setting was taken from.
    variables: dict[KeyPath, str] = field(default_factory=dict, compare=False)

    def layer(self, key: str) -> int:
        """The precedence of a setting's source: 0 for a default, then each file, then the overrides."""
        origin = self.known.get(tuple(key.split(".")), Origin())
        if origin.argument:
            return len(self.files) + 1
        return self.files.index(origin.file) + 1 if origin.file in self.files else 0

    def of(self, path: KeyPath) -> Origin:
        """The origin of a key, or of the nearest section around it that was written down."""
        around = (path[:length] for length in range(len(path), -1, -1))
        return next((self.known[key] for key in around if key in self.known), Origin())


@dataclass(eq=False)
class ConfigProblem(InputError):  # noqa: N818
    """One mistake in a config, and where it is. It is raised if reading can't go on, and else collected."""

    origin: Origin
    message: str

    def __str__(self) -> str:
        return sanitize(f"{self.origin}: {self.message}")


def read_file(path: Path, problems: list[ConfigProblem]) -> "Document":
    """Parse a config file, whose `data` is always a mapping."""
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: can't be read ({error.strerror}). Check its permissions.") from None
    if len(raw) > _MAX_BYTES:
        raise InputError(f"{path}: is over 1 MiB, too large for a config. Name a YAML file of settings.")
    try:
        text = raw.decode(encoding_of(raw))
    except UnicodeDecodeError:
        # Such text is harmless in a comment. Document reports the U+FFFD that it leaves in a value.
        text = raw.decode("ascii", "replace")
    # Old Windows tools end a file with Ctrl+Z.
    text = re.sub(r"\r\n?", "\n", text.lstrip("\ufeff").removesuffix("\x1a"))
    document = Document(text, Origin(path), problems)
    if not isinstance(document.data, dict | None):
        raise ConfigProblem(Origin(path, 1), "must hold settings, as lines of `key: value`.")
    document.data = document.data or {}
    return document


def encoding_of(raw: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, going by the first bytes. YAML has the same rules for that as JSON."""
    return json.detect_encoding(raw)


def plain_scalar(text: str) -> Any:
    """The value of an unquoted scalar, such as 1e-3, true or null."""
    return next((convert(text) for pattern, convert in _CORE_SCHEMA if re.fullmatch(pattern, text)), text)


class _Loader(yaml.BaseLoader):
    """Resolves no types, which is left to `plain_scalar`."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        return ""


class Document:
    """Parses YAML text into `data` and `origins`. Mistakes that it can read past go to `problems`.

    `at` is the key path of the text within the config, for the value of an override.
    """

    def __init__(self, text: str, origin: Origin, problems: list[ConfigProblem], at: KeyPath = ()) -> None:
        self.origins: dict[KeyPath, Origin] = {}
        self._text = text
        self._origin = origin
        self._problems = problems
        self._values = self._characters = 0
        node = self._compose()
        self.data: Any = None if node is None else self._convert(node, at)

    def _at(self, line: int) -> Origin:
        return replace(self._origin, line=line + 1)

    def _report(self, line: int, message: str) -> None:
        self._problems.append(ConfigProblem(self._at(line), message))

    def _compose(self) -> yaml.Node | None:
        for repairs_left in range(_MAX_REPAIRS, -1, -1):
            try:
                documents = yaml.compose_all(self._text, Loader=_Loader)
                nodes = [node for node in documents if node.value != ""]
            except yaml.MarkedYAMLError as error:
                if not (repairs_left and self._repair(error)):
                    raise self._explain(error) from None
            except yaml.reader.ReaderError as error:
                at = self._at(self._text.count("\n", 0, error.position))
                raise ConfigProblem(at, "has a control character. Save the file as plain UTF-8.") from None
            except RecursionError:
                message = f"is nested over {_MAX_DEPTH} levels deep. Flatten it."
                raise ConfigProblem(self._at(0), message) from None
            else:
                break
        if len(nodes) > 1:
            origin = self._at(nodes[1].start_mark.line)
            raise ConfigProblem(origin, "a second document starts here. Remove the --- line.")
        return nodes[0] if nodes else None

    def _repair(self, error: yaml.MarkedYAMLError) -> bool:
        """Fix the text where the intent is clear, so that later mistakes are found too. True if it did."""
        text, problem, context = self._text, error.problem_mark, error.context_mark
        if problem and text[problem.index : problem.index + 1] == "\t":
            # YAML 1.2 allows tabs between words and on empty lines.
            line = text.split("\n")[problem.line]
            if text[problem.index - problem.column : problem.index].strip() or line.strip()[:1] in "#":
                self._text = text[: problem.index] + re.sub("^\t+", " ", text[problem.index :], count=1)
                return True
        if context and "quoted scalar" in str(error.context):
            quoted = re.compile(r'"([^"\n]*\\[^"\n]*)"').match(text, context.index)
            if quoted:
                fixed = self._wrong_quotes(context.line, quoted[1])
                self._text = text[: quoted.start()] + fixed + text[quoted.end() :]
                return True
        return False

    def _wrong_quotes(self, line: int, inside: str) -> str:
        fixed = "'" + inside.replace("'", "''") + "'"
        self._report(line, f'in double quotes, the backslashes of "{inside}" are escapes. Write {fixed}')
        return fixed

    def _explain(self, error: yaml.MarkedYAMLError) -> ConfigProblem:
        lines = self._text.split("\n")
        line = error.problem_mark.line if error.problem_mark else 0
        tabbed = [number for number, text in enumerate(lines) if re.match(r" *\t\s*[^\s#]", text)]
        if line in tabbed:
            message = "is indented with a tab. Use spaces."
            *earlier, last = (ConfigProblem(self._at(number), message) for number in tabbed)
            self._problems += earlier
            return last
        start = error.context_mark.line if error.context_mark else line
        if "simple key" in str(error.context) or "quoted scalar" in str(error.context):
            line = start
        hint = _syntax_hint(lines[: line + 1])
        context = f" ({error.context} from line {start + 1})" if error.context and start != line else ""
        return ConfigProblem(self._at(line), f"is not valid YAML: {error.problem}{context}. {hint}")

    def _convert(self, node: yaml.Node, path: KeyPath, depth: int = 0) -> Any:
        line = node.start_mark.line
        self._values += 1
        if depth > _MAX_DEPTH or self._values > _MAX_VALUES or self._characters > _MAX_CHARACTERS:
            limits = f"{_MAX_DEPTH} levels, {_MAX_VALUES:,} values or {_MAX_CHARACTERS:,} characters"
            hint = "Look for an alias that holds itself or many others."
            raise ConfigProblem(self._at(line), f"goes past {limits}. {hint}")
        tag = node.tag.replace("tag:yaml.org,2002:", "!!")
        if tag not in ("", "!!str", "!!int", "!!float", "!!bool", "!!null", "!!map", "!!seq"):
            self._report(line, f"{dotted(path)} has the tag {tag}. Remove it: a config holds plain values.")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self.origins[(*path, index)] = self._at(item.start_mark.line)
            return [self._convert(item, (*path, index), depth + 1) for index, item in enumerate(node.value)]
        assert isinstance(node, yaml.ScalarNode)
        self.origins[path] = replace(self.origins.get(path, self._at(line)), text=node.value)
        return self._scalar(node, path, tag)

    def _scalar(self, node: yaml.ScalarNode, path: KeyPath, tag: str = "") -> Any:
        text, line = node.value, node.start_mark.line
        self._characters += len(text)
        if "\ufffd" in text:
            hint = "Its encoding (GBK or cp1252, perhaps) can't be told. Save the file as UTF-8."
            self._report(line, f"has text that is not UTF-8. {hint}")
        elif node.style == '"' and re.search(f"{CONTROL_CHARACTERS.pattern}|\xa0", text):
            typed = self._text[node.start_mark.index : node.end_mark.index].partition('"')[2][:-1]
            key = next((key for key in reversed(path) if isinstance(key, str)), "")
            if "\\" in typed and (_PATH_KEY.search(key) or _is_path(typed)):
                self._wrong_quotes(line, typed)
                return typed
        if tag == "!!str" or (node.style and not tag):
            return text
        value = plain_scalar(text)
        return float(value) if tag == "!!float" and isinstance(value, int) else value

    def _mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        own: dict[Any, Any] = {}
        lines: dict[Any, int] = {}
        # Merged keys first, so that the origins of this mapping's own keys replace theirs.
        for key_node, value in sorted(node.value, key=lambda pair: not _is_merge(pair[0])):
            at = self._at(key_node.start_mark.line)
            if not isinstance(key_node, yaml.ScalarNode):
                raise ConfigProblem(at, "has a list or mapping as a key. Put text with braces in quotes.")
            if _is_merge(key_node):
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode):
                        raise ConfigProblem(at, "<< must be followed by the alias of a mapping.")
                    merged = {**self._convert(source, path, depth), **merged}
                continue
            key = self._scalar(key_node, ())
            if key in lines:
                message = f"{dotted((*path, key))} is set twice, on lines {lines[key]} and {at.line}."
                self._problems.append(ConfigProblem(at, f"{message} Keep one."))
            lines[key] = at.line
            self.origins[(*path, key)] = at
            own[key] = self._convert(value, (*path, key), depth)
        return {**merged, **own}


def _syntax_hint(lines: list[str]) -> str:
    """A hint for a syntax error on the last of `lines`. The cause may be on the non-empty line before."""
    without_comments = (text.split("#")[0].strip(" ") for text in lines)
    written = [(number, code) for number, code in enumerate(without_comments, 1) if code]
    for number, code in written[-2:]:
        if code.startswith("```"):
            return f"Remove the ``` on line {number}, and its partner."
        if hint := look_alike_hint(code, f" on line {number}"):
            return hint
    return "Check the indentation, quotes and brackets, and that a space follows each colon."


def _is_path(typed: str) -> bool:
    on_disk = typed[0].isalnum() and os.path.exists(local_path(typed))  # noqa: PTH110 - never raises
    return on_disk or _PATH_START.match(typed) is not None


def _is_merge(key: yaml.Node) -> bool:
    return isinstance(key, yaml.ScalarNode) and key.value == "<<" and not key.style


def to_yaml(data: Any) -> str:
    """Text that YAML 1.1 and 1.2 both read back as `data`."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = None if isinstance(plain_scalar(data), str) else "'"
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)
