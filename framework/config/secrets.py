"""Finds secrets, such as API keys, among the settings. They reach the user's code, but are never stored."""

import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from framework.config.fields import KeyPath, dotted
from framework.host.errors import SettingError, register_secrets
from framework.host.files import is_address

# A stored config has ${env:NAME} in place of a secret. The names that we make up start with PREFIX.
PREFIX = "CROSSTRAIN_"
VARIABLE = re.compile(r"\$\{env:([A-Za-z_]\w*)\}", re.ASCII)

# Words that make "key" or "token" a secret's name, as in api_key.
_OWNERS = (
    "api|access|secret|private|auth|account|client|service|subscription|licen[cs]e|encryption|signing|app|"
    "consumer|storage|ssh|session|refresh|bearer|bot|sas|hf|huggingface|hub|github|gitlab|slack|wandb|openai|"
    "anthropic|gemini|google|azure|comet|neptune|kaggle|roboflow|aws"
)
_SECRET_KEY = re.compile(
    r".*(password|passwd|passphrase|secret|credential|authorization|webhook(_?url)?|connection_?string|"
    rf"({_OWNERS})_?(key|token)|secret_key_base)s?|(.*_)?(auth|pwd|pass|pat|cookies?)|token(_({_OWNERS}))?"
)
# These are often ordinary settings, such as `pool_token: mean`, so only a long value counts as a secret.
_DOUBTFUL_KEY = re.compile(r".+token|(.*_)?(master|shared)_?key")
_MIN_DOUBTFUL_LENGTH = 8
# A tokenizer's settings and special tokens are no secrets.
_TOKENIZERS_KEY = re.compile(
    r"(.*_)?(pad|padding|[be]os|sos|eo[dtf]|unk|unknown|oov|sep|cls|class|mask|blank|start|end|stop|special|"
    r"image|video|audio|prefix|suffix|placeholder|first|last|next|per|max|min|num|n|null|nil)_?token"
)
_SPECIAL_TOKEN = re.compile(r"\s*|<.*>|\[.*\]", re.DOTALL)

# A host and its port, or a Windows drive.
_NO_USER = r"(?:localhost|\d+(?:\.\d+){3}|\[[\da-fA-F:]+\]):\d+/|[A-Za-z]:[/\\]"
# Secrets inside a longer string. Group 2 is the secret.
_INSIDE_TEXT = {
    # A URL's password may contain @ or a slash. So `name:123/a@b` may hold one, unless it is surely a port.
    "password": re.compile(rf"(://(?!{_NO_USER})(?:\$\{{env:\w+\}}|[^\s/:@])*+:)(\S+)(?=@)"),
    "user": re.compile(r"(https?://)((?:[\w.-]|\$\{env:\w+\})+)(?=@)"),
    "bearer": re.compile(r"(?i)(\bauthorization: *(?:bearer |basic |token )?)(\S+)"),
}
# In a URL's query, or a database's connection string.
_ASSIGNMENT = re.compile(r"(?<![^?&; ])([\w-]{1,60})=([^&; ]+)")


def secrets_in(data: Any) -> dict[KeyPath, Any]:
    """Every secret in nested mappings and lists, by its key path."""
    found: dict[KeyPath, Any] = {}
    replace_secrets(data, found.setdefault)
    return found


def hide_secrets(data: Any) -> None:
    """Keep the secrets in `data` out of every later message of this process."""
    register_secrets(text for text in map(str, secrets_in(data).values()) if not VARIABLE.fullmatch(text))


def reject_login(key: str, root: str) -> None:
    """For a root of shards, whose address is in messages and in the names of caches."""
    if is_address(root) and secrets_in(root):
        raise SettingError(key, "holds a login. Give it in the environment, as AWS_ACCESS_KEY_ID.")


def as_variables(data: Any, known: Mapping[KeyPath, str]) -> Any:
    """Replace each secret by the variable that it came from, or else by one named after its key."""

    def variable(path: KeyPath, value: Any) -> str:
        if isinstance(value, str) and VARIABLE.fullmatch(value):
            return value
        name = known.get(path) or PREFIX + re.sub(r"\W", "_", dotted(path), flags=re.ASCII).upper()
        return f"${{env:{name}}}"

    return replace_secrets(data, variable)


def without_secrets(data: Any) -> Any:
    """Remove the secrets, so that adding, dropping or changing one does not count as a change."""
    return _drop_blank_secrets(replace_secrets(data, lambda *_: ""))


def is_secret(key: Any, value: Any) -> bool:
    """Whether a setting holds a secret, going by its key and its value."""
    if value is None or isinstance(value, bool) or not names_a_secret(key):
        return False
    words = _snake_case(key)
    if isinstance(value, int | float):
        is_password = "passw" in words or "pwd" in words
        return is_password or (isinstance(value, int) and ("pass" in words or abs(value) > 10**6))
    if isinstance(value, str) and _SPECIAL_TOKEN.fullmatch(value):
        return bool(value.strip()) and not words.endswith("token")
    return bool(_SECRET_KEY.fullmatch(words)) or len(str(value)) >= _MIN_DOUBTFUL_LENGTH


@cache
def names_a_secret(key: Any) -> bool:
    """Whether a key's name suggests a secret."""
    words = _snake_case(key)
    is_login = re.search("db|smtp|ftp|sql|user|proxy|basic|http|hf", words)
    if words.endswith(("_pass", "_auth")) and not is_login:
        return False
    is_named = _SECRET_KEY.fullmatch(words) or _DOUBTFUL_KEY.fullmatch(words)
    return bool(is_named) and not _TOKENIZERS_KEY.fullmatch(words)


def _snake_case(key: Any) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", str(key)).lower()


def replace_secrets(data: Any, replace: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    """Copy `data`, with `replace(path, secret)` for each secret.

    For a secret inside a string, such as a URL's password, the path ends with a name for that part.
    """
    if isinstance(data, Mapping):
        return {key: replace_secrets(value, replace, (*path, key)) for key, value in data.items()}
    if isinstance(data, list | tuple):
        items = [replace_secrets(value, replace, (*path, place)) for place, value in enumerate(data)]
        return items if isinstance(data, list) else tuple(items)
    if any(is_secret(key, data) for key in path):
        return replace(path, data)
    if not isinstance(data, str):
        return data

    def replace_assignment(found: re.Match[str]) -> str:
        name, value = found.groups()
        is_signature = "://" in data and re.fullmatch(r"(?i)key|sig|(.*-)?signature", name)
        if is_signature or is_secret(name, value):
            return f"{name}={replace((*path, name), value)}"
        return found[0]

    for part, pattern in _INSIDE_TEXT.items():
        data = pattern.sub(lambda found, part=part: f"{found[1]}{replace((*path, part), found[2])}", data)  # type: ignore[misc]
    return _ASSIGNMENT.sub(replace_assignment, data)


def _drop_blank_secrets(data: Any) -> Any:
    if isinstance(data, dict):
        blank = {key for key, value in data.items() if value in ("", None) and names_a_secret(key)}
        return {key: _drop_blank_secrets(value) for key, value in data.items() if key not in blank}
    return list(map(_drop_blank_secrets, data)) if isinstance(data, list) else data
