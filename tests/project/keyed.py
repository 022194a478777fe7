"""Parts that need a key, and quote it when they fail."""

import os
from pathlib import Path

from jobs import data


def source(api_key, url="", pad_token="", max_tokens=0, fails=False):
    if fails:
        raise OSError(f"https://host/data?key={api_key} answered 403")
    assert (api_key[::-1], url.count("${")) == (Path("expected").read_text(), 0)
    return data()


class Notify:
    def __init__(self, headers):
        self.key = headers["X-Api-Key"]

    def on_step(self, event):
        if event.step == int(os.environ.get("FAIL_AT", "0")):
            raise ConnectionError(f"{self.key!r} was refused")
