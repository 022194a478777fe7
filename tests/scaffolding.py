"""Helpers for the tests of `new` and `update`."""

import io
import os
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

from framework.cli import main


def command(*arguments, status=0):
    """What it prints. In this process, which is quicker."""
    output = io.StringIO()
    with redirect_stdout(output), redirect_stderr(output), pytest.raises(SystemExit) as ended:
        main([str(argument) for argument in arguments])
    assert ended.value.code == status, output.getvalue()
    assert "Traceback" not in output.getvalue(), output.getvalue()
    return output.getvalue()


def new(folder, *options):
    command("new", folder, "--no-input", *options)
    return Path(folder).absolute()


def tree(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def edit(path, old, new):
    assert old.encode() in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old.encode(), new.encode(), 1))


def with_path(folder=None):
    """An environment that leads to no Crosstrain but the one in this folder."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return environment | ({"PYTHONPATH": str(folder)} if folder else {})
