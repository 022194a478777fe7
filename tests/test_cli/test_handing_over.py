"""What leaves a run, to a terminal or to other people, holds no more than it should."""

import zipfile
from pathlib import Path

import pytest

from jobs_support import settings
from support import quick_config, run, write
from using import ON_PHOTOS, command, photos, refusal

ESCAPE = "\x1b[31m"


@pytest.mark.skipif("os.name == 'nt'", reason="Windows has no such names")
def test_names_from_the_data_send_no_codes_to_the_terminal():
    photos()
    Path("photos/red").rename(f"photos/{ESCAPE}red")
    write(f"photos/blue/{ESCAPE}notes.png", "no image")
    for arguments in ("check", "--data"), ("train",), ("train", "data.on_error=skip"):
        done = command(*arguments, quick_config(), *ON_PHOTOS)
        assert "\x1b" not in done.out + done.err
        assert "\\x1b[31m" in done.out + done.err


def test_a_command_to_paste_does_not_run_what_a_folders_name_holds():
    done = command("train", quick_config(), "run.dir=runs/x$(echo hi)")
    assert "crosstrain predict 'runs/x$(echo hi)' FILES" in done.out


def test_an_export_holds_nothing_of_the_source():
    run(*settings("Masking"), "run.dir=out")
    assert command("export", "out", "--format", "pt2").status == 0
    with zipfile.ZipFile("out/export/model.pt2") as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert b"project/jobs.py" not in content
    assert b"inputs.nan_to_num()" not in content
    assert b"nan_to_num" in content


def test_aliases_that_multiply_a_long_text_are_refused():
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 5)]
    text = "\n    ".join(["model:\n  args:", f"a0: &a0 {'x' * 10_000}", *levels])
    assert "10,000,000 characters" in refusal("check", write("big.yaml", text))
