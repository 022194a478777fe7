"""What a message must not carry to a terminal or a log: a secret, or a control code from the user's data."""

import logging
import re
from collections.abc import Iterable
from urllib.parse import quote

HIDDEN = "***"
# A shorter one would turn up inside ordinary words and numbers.
SHORTEST_SECRET = 6
_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_secrets: set[str] = set()


def keep_out_of_messages(secrets: Iterable[str]) -> None:
    for secret in secrets:
        # An error may quote it as it is, inside a URL, or by repr.
        _secrets.update(
            [secret, quote(secret, safe=""), repr(secret)[1:-1]] * (len(secret) >= SHORTEST_SECRET)
        )


def safe_to_show(text: str) -> str:
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def _made_safe(record: logging.LogRecord) -> bool:
    if (safe := safe_to_show(message := record.getMessage())) != message:
        record.msg, record.args = safe, None
    return True


logging.getLogger("crosstrain").addFilter(_made_safe)
