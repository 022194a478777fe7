"""Sets one variable in Compose's .env, and leaves every other byte as it is."""

import codecs
import re
from pathlib import Path

from framework.host.errors import RunError

# Every assignment is matched, so that a line inside another's quoted value is not taken for one.
_ASSIGNMENT = re.compile(
    rb"""
    ^(?P<start> [ \t]* (?:export[ \t]+)? (?P<name>[\w.-]+) [ \t]* [=:] [ \t]* )
    (?: "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' | [^\r\n]*? (?=[ \t]+\#|[ \t]*\r?$) )
    """,
    re.DOTALL | re.MULTILINE | re.VERBOSE,
)


def set_variable(path: Path, name: str, value: str) -> bool:
    """Whether the file had to change. A missing one is made."""
    by_hand = f"Put the line {name}={value} in it yourself."
    # A container would follow the link into its own files, which end with it.
    if path.is_symlink() and not path.resolve().is_relative_to(path.parent.resolve()):
        raise RunError(f"{path}: is a link to a file outside the project. {by_hand}")
    try:
        before = path.read_bytes() if path.exists() else b""
        if b"\0" in before:
            raise RunError(f"{path}: is not UTF-8, so Compose can't read it. Save it as UTF-8.")
        after = _with_variable(before, name.encode(), value.encode())
        if after == before:
            return False
        # In place, which keeps the owner and the mode. Cut last, so that a full disk does not empty it.
        with path.open("r+b" if before else "wb") as file:
            file.write(after)
            file.truncate()
    except OSError as error:
        raise RunError(f"{path}: can't be changed ({error.strerror or error}). {by_hand}") from None
    return True


def _with_variable(content: bytes, name: bytes, value: bytes) -> bytes:
    bom = codecs.BOM_UTF8 if content.startswith(codecs.BOM_UTF8) else b""
    text = content.removeprefix(bom)
    if any(found["name"] == name for found in _ASSIGNMENT.finditer(text)):
        return bom + _ASSIGNMENT.sub(lambda at: at["start"] + value if at["name"] == name else at[0], text)
    line_end = b"\r\n" if b"\r\n" in text else b"\n"
    if text and not text.endswith(b"\n"):
        text += line_end
    return bom + text + name + b"=" + value + line_end
