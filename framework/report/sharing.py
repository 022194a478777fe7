"""A run's settings as they are shown to others: under dotted keys, and without secrets."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from framework.config.secrets import is_secret, names_a_secret
from framework.host.messages import HIDDEN

# A password may itself hold an @ or a slash.
_LOGIN = re.compile(r"://(?:[^\s/:]*:(?!\d+/|[/\\])\S*|[^\s/]*)@")
_QUERY = re.compile(r"(://[^\s?]{1,2000}\?)[^\s\"']+")


def without_logins(text: str) -> str:
    """A URL loses its user and password, and its query, which may be a signature."""
    return _QUERY.sub(rf"\1{HIDDEN}", _LOGIN.sub(f"://{HIDDEN}@", text)) if "://" in text else text


def shown_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Each value is a number, a flag, None or text."""
    leaves = ((key, value) for key, value in _leaves("", settings) if key not in ("format", "run.dir"))
    return {key: HIDDEN if _is_secret(key, value) else _plain(value) for key, value in leaves}


def without_secrets(text: str, settings: Mapping[str, Any]) -> str:
    """An error may quote a setting."""
    for key, value in _leaves("", settings):
        if _is_secret(key, value) and len(str(value)) > 3:
            text = text.replace(str(value), HIDDEN)
    return text


def _is_secret(key: str, value: Any) -> bool:
    *above, own = key.split(".")
    return is_secret(own, value) or any(map(names_a_secret, above))


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return json.dumps([_plain(one) if isinstance(one, str) else one for one in value], ensure_ascii=False)
    return without_logins(value) if isinstance(value, str) else value


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(isinstance(one, Mapping | list) for one in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _leaves(f"{key}.{name}" if key else str(name), inner)
    else:
        yield key, value
