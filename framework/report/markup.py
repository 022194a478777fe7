"""Builds HTML and SVG elements. No text gets into one without being redacted and escaped."""

from html import escape
from typing import Any

from framework.report.run_files import redact


class Html(str):
    """Text that is markup already. Any other text is redacted and escaped on its way into the page."""


def tag(name: str, css_class: str = "", /, *children: Any, **attributes: Any) -> Html:
    """An HTML or SVG element. An underscore in an attribute's name becomes a hyphen."""
    given = {"class": css_class or None, **attributes}.items()
    listed = "".join(f' {key.replace("_", "-")}="{_markup(str(v))}"' for key, v in given if v is not None)
    return Html(f"<{name}{listed}>" + ("" if name == "img" else f"{join(*children)}</{name}>"))


def join(*parts: Any) -> Html:
    """Concatenate markup and text. Lists are unpacked, and None is left out."""
    return Html("".join(_markup(part) for part in parts if part is not None))


def _markup(part: Any) -> str:
    if isinstance(part, list):
        return join(*part)
    return part if isinstance(part, Html) else escape(redact(str(part)))
