"""Writing a setting changes that setting, and no other byte that it can leave."""

import codecs
import json
import random
import re
from pathlib import Path

import pytest
import yaml

from framework.config import edit
from framework.config.edit import write_settings
from framework.config.load import load_config
from framework.host.errors import InputError
from support import ON_WINDOWS, write

BLOCK = ("training", "platform_settings", "linux")
LINES = "training:\n  platform_settings:\n    linux:\n      num_workers: 3\n"
HEAD = "training:\n  platform_settings:\n"


def edited(raw, **values):
    Path("c.yaml").write_bytes(raw)
    write_settings(Path("c.yaml"), BLOCK, values or {"num_workers": 3})
    assert [path.name for path in Path().iterdir()] == ["c.yaml"]
    return Path("c.yaml").read_bytes()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", LINES),
        ("# Nothing yet", f"# Nothing yet\n{LINES}"),
        ("---\n# Nothing yet\n", f"---\n# Nothing yet\n{LINES}"),
        ("seed: 1\n\n# The end\n", f"seed: 1\n{LINES}\n# The end\n"),
        ("seed: 1\n...\n", f"seed: 1\n{LINES}...\n"),
        ("seed:\t1\t# Tabs\n", f"seed:\t1\t# Tabs\n{LINES}"),
        (
            "model:\n  args:\n    a: |\n      b\nseed: 1",
            f"model:\n  args:\n    a: |\n      b\nseed: 1\n{LINES}",
        ),
        ("model:\n  args:\n    a: |\n      b\n# c\n", f"model:\n  args:\n    a: |\n      b\n{LINES}# c\n"),
        ("training:  # Later\nseed: 1\n", LINES.replace(":", ":  # Later", 1) + "seed: 1\n"),
        ("training: null\n", "training: {platform_settings: {linux: {num_workers: 3}}}\n"),
        ("{training: }", "{training: {platform_settings: {linux: {num_workers: 3}}} }"),
        (LINES.replace("3", "'auto'  # Why"), LINES.replace("3", "3  # Why")),
        (LINES.replace(" 3", ""), LINES),
        (HEAD + "    linux: {}\n", HEAD + "    linux: {num_workers: 3}\n"),
        (HEAD + "    linux: {preload: true,}\n", HEAD + "    linux: {preload: true, num_workers: 3,}\n"),
        (
            HEAD + "    windows: &all {num_workers: 0}\n    linux: *all  # Too\n",
            HEAD + "    windows: &all {num_workers: 0}\n    linux: {<<: *all, num_workers: 3}  # Too\n",
        ),
        (
            HEAD + "    linux: &all {num_workers: 0, data_root: 07}\n    macos: *all\n",
            HEAD
            + "    linux: &all {num_workers: 3, data_root: 07}\n    macos: {num_workers: 0, data_root: 07}\n",
        ),
        (
            LINES.replace("3", "&n 1") + "    macos: {num_workers: *n}\n",
            LINES + "    macos: {num_workers: 1}\n",
        ),
        (
            HEAD + "    <<: {linux: {data_root: 'D:\\a b'}}\n",
            HEAD
            + "    <<: {linux: {data_root: 'D:\\a b'}}\n    linux: {data_root: 'D:\\a b', num_workers: 3}\n",
        ),
    ],
)
def test_the_edit_is_the_one_that_a_person_would_make(before, after):
    assert edited(before.encode()).decode() == after


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "codec"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
        (b"", "utf-16-le"),
        (b"", "cp1252"),
        (b"", "gbk"),
    ],
)
def test_the_encoding_and_line_ends_stay(mark, codec, newline):
    def saved(text):
        return mark + text.replace("\n", newline).encode(codec)

    assert edited(saved("seed: 1  # Für ein Café\n")) == saved(f"seed: 1  # Für ein Café\n{LINES}")


def test_what_a_file_extends_stays_and_still_counts():
    base = write("base.yaml", HEAD + "    linux: {num_workers: 0, prefetch_factor: 5}\n")
    before = base.read_bytes()
    write_settings(write("c.yaml", "extends: base.yaml\n"), BLOCK, {"num_workers": 3, "preload": True})
    linux = load_config("c.yaml").training.platform_settings.linux
    assert linux.num_workers == 3
    assert linux.preload
    assert linux.prefetch_factor == 5
    assert base.read_bytes() == before


def test_an_edit_that_would_change_more_is_refused(monkeypatch):
    file, real = write("c.yaml", "seed: 1\n"), edit._set
    monkeypatch.setattr(edit, "_set", lambda *given: real(*given).replace("seed: 1", "seed: true"))
    with pytest.raises(InputError, match="left as it is"):
        write_settings(file, BLOCK, {"num_workers": 3})
    assert file.read_text() == "seed: 1\n"
    assert list(Path().iterdir()) == [file]


@pytest.mark.skipif(ON_WINDOWS, reason="links need a privilege there, and files have no such modes")
def test_a_link_and_the_mode_stay():
    file = write("real.yaml")
    file.chmod(0o640)
    Path("link.yaml").symlink_to(file)
    write_settings(Path("link.yaml"), BLOCK, {"num_workers": 3})
    assert file.read_text() == LINES
    assert file.stat().st_mode & 0o777 == 0o640


class Author:
    """Writes a config in any mix of styles, with comments, anchors, aliases and merges."""

    KEYS = (
        ("seed", "training", "run"),
        ("epochs", "platform_settings"),
        ("windows", "linux", "macos"),
        ("num_workers", "preload", "data_root"),
    )

    def __init__(self, seed):
        self.random, self.anchors, self.count = random.Random(seed), {}, 0

    def comment(self):
        self.count += 1
        return f"  # note {self.count}: {{a}}, 'b" * (self.random.random() < 0.4)

    def value(self, depth, indent, in_flow):
        """The text that follows a key's colon."""
        choose, known = self.random.choice, self.anchors.setdefault(depth, [])
        end = "" if in_flow else f"{self.comment()}\n"
        kind = choose(["null", "alias", *["plain"] * 6])
        if kind == "null" or (kind == "alias" and not known):
            return choose([" ", " null", " ~"]) + end
        if kind == "alias":
            return f" *{choose(known)}{end}"
        self.count += 1
        name = f"a{self.count}" * (self.random.random() < 0.4)
        anchor = f" &{name}" * bool(name)
        if depth == len(self.KEYS):
            text = f"{anchor} {choose(['0', 'auto', 'true', json.dumps('a, #b'), repr('it: s')])}{end}"
        elif in_flow or self.random.random() < 0.4:
            text = f"{anchor} {{{', '.join(self.entries(depth, 0, True))}}}{end}"
        else:
            text = anchor + end + "".join(self.entries(depth, indent + choose([1, 2, 4]), False))
        known += [name] * bool(name)
        return text

    def entries(self, depth, indent, in_flow):
        known, lines = self.anchors.get(depth), []
        if known and self.random.random() < 0.4:
            lines.append(f"{' ' * indent}<<: *{self.random.choice(known)}" + "\n" * (not in_flow))
        keys = self.random.sample(self.KEYS[depth], len(self.KEYS[depth]))
        for key in [key for key in keys if self.random.random() < 0.8] or keys[:1]:
            # Any key may hold what another holds, so that all kinds of node come to be shared.
            lines.append(f"{' ' * indent}{key}:{self.value(depth + 1, indent, in_flow)}")
            lines += [f"{self.comment()}\n"] * (not in_flow and self.random.random() < 0.2)
        return lines


def test_any_layout_gets_just_that_change(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    for seed in range(60):
        text, values = "".join(Author(seed).entries(0, 0, False)), {"num_workers": 3, "preload": False}
        # Through JSON, so that aliases become copies.
        holder = expected = json.loads(json.dumps(yaml.safe_load(text)))
        for key in BLOCK:
            holder[key] = holder = holder.get(key) or {}
        holder.update(values)
        result = edited(text.encode(), **values).decode()
        assert yaml.safe_load(result) == expected, text
        assert re.findall("# note.*", result) == re.findall("# note.*", text), text
        assert edited(result.encode(), **values).decode() == result
