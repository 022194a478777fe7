"""Settings that hold a secret, which reaches the user's code and nothing that is stored."""

import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from framework.config.section import KeyPath, dotted
from framework.host.messages import keep_out_of_messages

PREFIX = "CROSSTRAIN_"
VARIABLE = re.compile(r"\$\{env:([A-Za-z_]\w*)\}", re.ASCII)
_KINDS_OF_KEY = (
    "api|access|secret|private|auth|account|client|service|subscription|licen[cs]e|encryption|signing|"
    "app|consumer|master|shared|storage|ssh|wandb|openai|anthropic|comet|neptune|kaggle|aws"
)
_SECRET_KEY = re.compile(
    r".*(password|passwd|passphrase|secret|token|credentials?|authorization|webhook(_?url)?|"
    rf"connection_?string|({_KINDS_OF_KEY})_?key)|(.*_)?(auth|pwd|pass|pat|cookies?)"
)
_TOKENIZERS_KEY = re.compile(
    r"(.*_)?(pad|padding|[be]os|sos|eo[dtf]|unk|unknown|oov|sep|cls|class|mask|blank|start|end|stop|special|"
    r"image|video|audio|prefix|suffix|placeholder|first|last|next|per|max|min|num|n|null|nil)_?token"
)
_SPECIAL_TOKEN = re.compile(r"\s*|<.*>|\[.*\]", re.DOTALL)
# A password may itself hold an @ or a slash, but does not look like a port or a Windows drive.
_PASSWORD_IN_URL = re.compile(r"(://[^\s/:@]*:)(?!\d+/|[/\\])(\S+)(?=@)")


@cache
def names_a_secret(key: Any) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", str(key)).lower()
    if words.endswith(("_pass", "_auth")) and not re.search("db|smtp|ftp|sql|user|proxy|basic|http", words):
        return False
    return bool(_SECRET_KEY.fullmatch(words)) and not _TOKENIZERS_KEY.fullmatch(words)


def is_secret(key: Any, value: Any) -> bool:
    if value is None or isinstance(value, bool | float) or not names_a_secret(key):
        return False
    if isinstance(value, int):
        return "pass" in str(key).lower() or "pwd" in str(key).lower() or abs(value) > 10**6
    return not (isinstance(value, str) and _SPECIAL_TOKEN.fullmatch(value))


def replaced(data: Any, stand_in: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    """A copy, with `stand_in` for each secret. A URL loses only its password."""
    if isinstance(data, Mapping):
        return {key: replaced(value, stand_in, (*path, key)) for key, value in data.items()}
    if isinstance(data, list | tuple):
        items = [replaced(value, stand_in, (*path, place)) for place, value in enumerate(data)]
        return items if isinstance(data, list) else tuple(items)
    if any(is_secret(key, data) for key in path):
        return stand_in(path, data)
    if isinstance(data, str):
        return _PASSWORD_IN_URL.sub(lambda url: f"{url[1]}{stand_in((*path, 'password'), url[2])}", data)
    return data


def secrets_in(data: Any, path: KeyPath = ()) -> dict[KeyPath, Any]:
    found: dict[KeyPath, Any] = {}
    replaced(data, found.setdefault, path)
    return found


def hide_secrets(data: Any) -> None:
    """From every later message of this process."""
    keep_out_of_messages(text for text in map(str, secrets_in(data).values()) if not VARIABLE.fullmatch(text))


def as_variables(data: Any, known: Mapping[KeyPath, str]) -> Any:
    """Each secret as the variable that it came from, or else as one that is named after its key."""

    def variable(path: KeyPath, value: Any) -> str:
        if isinstance(value, str) and VARIABLE.fullmatch(value):
            return value
        name = known.get(path) or PREFIX + re.sub(r"\W", "_", dotted(path), flags=re.ASCII).upper()
        return f"${{env:{name}}}"

    return replaced(data, variable)


def without_secrets(data: Any) -> Any:
    """For comparing: to give a secret, drop one or change one is no change."""
    return _pruned(replaced(data, lambda *_: ""))


def _pruned(data: Any) -> Any:
    if isinstance(data, dict):
        kept = {
            key: value for key, value in data.items() if not (value in ("", None) and names_a_secret(key))
        }
        return {key: _pruned(value) for key, value in kept.items()}
    return list(map(_pruned, data)) if isinstance(data, list) else data
