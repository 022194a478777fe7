"""Settings that hold a secret, which reaches the user's code and is never stored."""

import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from framework.config.fields import KeyPath, dotted
from framework.host.errors import register_secrets

PREFIX, SHORTEST_DOUBTFUL = "CROSSTRAIN_", 8
VARIABLE = re.compile(r"\$\{env:([A-Za-z_]\w*)\}", re.ASCII)
_OWNERS = (
    "api|access|secret|private|auth|account|client|service|subscription|licen[cs]e|encryption|signing|app|"
    "consumer|storage|ssh|session|refresh|bearer|bot|sas|hf|huggingface|hub|github|gitlab|slack|wandb|openai|"
    "anthropic|gemini|google|azure|comet|neptune|kaggle|roboflow|aws"
)
_SECRET_KEY = re.compile(
    r".*(password|passwd|passphrase|secret|credential|authorization|webhook(_?url)?|connection_?string|"
    rf"({_OWNERS})_?(key|token)|secret_key_base)s?|(.*_)?(auth|pwd|pass|pat|cookies?)|token(_({_OWNERS}))?"
)
# As often an ordinary setting, such as pool_token: mean.
_DOUBTFUL_KEY = re.compile(r".+token|(.*_)?(master|shared)_?key")
_TOKENIZERS_KEY = re.compile(
    r"(.*_)?(pad|padding|[be]os|sos|eo[dtf]|unk|unknown|oov|sep|cls|class|mask|blank|start|end|stop|special|"
    r"image|video|audio|prefix|suffix|placeholder|first|last|next|per|max|min|num|n|null|nil)_?token"
)
_SPECIAL_TOKEN = re.compile(r"\s*|<.*>|\[.*\]", re.DOTALL)
_INSIDE_TEXT = {
    # It may itself hold an @ or a slash, but does not look like a port or a Windows drive.
    "password": re.compile(r"(://(?:\$\{env:\w+\}|[^\s/:@])*+:)(?!\d+/|[/\\])(\S+)(?=@)"),
    "user": re.compile(r"(https?://)((?:[\w.-]|\$\{env:\w+\})+)(?=@)"),
    "bearer": re.compile(r"(?i)(\bauthorization: *(?:bearer |basic |token )?)(\S+)"),
}
# In a URL's query, or a database's connection string.
_ASSIGNMENT = re.compile(r"(?<![^?&; ])([\w-]{1,60})=([^&; ]+)")


def _words(key: Any) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", str(key)).lower()


@cache
def names_a_secret(key: Any) -> bool:
    words = _words(key)
    if words.endswith(("_pass", "_auth")) and not re.search(
        "db|smtp|ftp|sql|user|proxy|basic|http|hf", words
    ):
        return False
    is_named = _SECRET_KEY.fullmatch(words) or _DOUBTFUL_KEY.fullmatch(words)
    return bool(is_named) and not _TOKENIZERS_KEY.fullmatch(words)


def is_secret(key: Any, value: Any) -> bool:
    if value is None or isinstance(value, bool) or not names_a_secret(key):
        return False
    words = _words(key)
    if isinstance(value, int | float):
        return (
            "passw" in words
            or "pwd" in words
            or (isinstance(value, int) and ("pass" in words or abs(value) > 10**6))
        )
    if isinstance(value, str) and _SPECIAL_TOKEN.fullmatch(value):
        return bool(value.strip()) and not words.endswith("token")
    return bool(_SECRET_KEY.fullmatch(words)) or len(str(value)) >= SHORTEST_DOUBTFUL


def replaced(data: Any, stand_in: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    """A copy, with `stand_in` for each secret. One that is a part of a text gets a name below its path."""
    if isinstance(data, Mapping):
        return {key: replaced(value, stand_in, (*path, key)) for key, value in data.items()}
    if isinstance(data, list | tuple):
        items = [replaced(value, stand_in, (*path, place)) for place, value in enumerate(data)]
        return items if isinstance(data, list) else tuple(items)
    if any(is_secret(key, data) for key in path):
        return stand_in(path, data)
    if not isinstance(data, str):
        return data

    def assigned(found: re.Match[str]) -> str:
        name, value = found.groups()
        is_signature = "://" in data and re.fullmatch(r"(?i)key|sig|(.*-)?signature", name)
        return (
            f"{name}={stand_in((*path, name), value)}" if is_signature or is_secret(name, value) else found[0]
        )

    for part, pattern in _INSIDE_TEXT.items():
        data = pattern.sub(lambda found, part=part: f"{found[1]}{stand_in((*path, part), found[2])}", data)  # type: ignore[misc]
    return _ASSIGNMENT.sub(assigned, data)


def secrets_in(data: Any, path: KeyPath = ()) -> dict[KeyPath, Any]:
    found: dict[KeyPath, Any] = {}
    replaced(data, found.setdefault, path)
    return found


def hide_secrets(data: Any) -> None:
    """From every later message of this process."""
    register_secrets(text for text in map(str, secrets_in(data).values()) if not VARIABLE.fullmatch(text))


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
