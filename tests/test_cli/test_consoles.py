"""Output in the code pages that Windows gives a pipe or a console."""

import io
import os
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from support import ON_ITS_OWN, ON_WINDOWS, crosstrain, quick_config, read_json, run, write

pytestmark = pytest.mark.windows
# cp1252 has the first word alone, GBK the second too, and neither the third.
NAME = "café 训练 한"


def in_code_page(page):
    return {"env": {**os.environ, "PYTHONIOENCODING": page}, "encoding": page}


def as_shown(page):
    return NAME.encode(page, "backslashreplace").decode(page)


@pytest.mark.parametrize("page", ["cp1252", "gbk"])
def test_train_called_from_a_script_writes_to_a_strict_pipe(page):
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), page, write_through=True)) as pipe:
        for _ in "started", "already finished":
            run(f"run.dir={NAME}")
    assert pipe.buffer.getvalue().decode(page).count(as_shown(page)) == 6


@pytest.mark.parametrize("page", ["cp1252", "gbk"])
def test_commands_name_any_file_and_key(page):
    good = crosstrain("check", write(f"{NAME}.yaml", "# 注释\nseed: 1"), **in_code_page(page))
    bad = crosstrain("check", write("c.yaml", f"{NAME}: 1"), **in_code_page(page))
    assert good.returncode == 0
    assert good.stdout.startswith(f"{as_shown(page)}.yaml: no faults")
    assert bad.returncode == 2
    assert bad.stderr.startswith(f"c.yaml:1: {as_shown(page)} is not")


@pytest.mark.full
def test_a_print_in_a_rank_or_a_worker_does_not_end_the_run():
    chatty = f"""
        import torch

        class Chatty:
            def __len__(self):
                return 4
            def __getitem__(self, index):
                print("sample {NAME}")
                return torch.ones(2), index % 2

        def load():
            print("source {NAME}")
            return {{"train": Chatty()}}
    """
    write("chatty.py", chatty)
    workers = [
        f"training.platform_settings.{name}={{num_workers: 1, start_method: spawn}}"
        for name in ("linux", "windows", "macos")
    ]
    launched = "data.source=chatty.py:load", "run.max_restarts=1", *workers
    done = crosstrain("train", quick_config(), *launched, **in_code_page("gbk"))
    assert done.returncode == 0
    assert done.stderr == ""
    assert all(f"{word} {as_shown('gbk')}" in done.stdout for word in ("source", "sample"))


ON_A_CONSOLE = """
    import ctypes, sys, threading, time
    from pathlib import Path
    from framework.cli import main

    # It would turn escape codes on, which Wine then shows as text.
    sys.modules["colorama"] = None
    windows = ctypes.windll.kernel32
    windows.GetStdHandle.restype = ctypes.c_void_p
    console = ctypes.c_void_p(windows.GetStdHandle(-11))
    # As an old cmd.exe is: it shows escape codes as text.
    assert windows.SetConsoleMode(console, 3) and windows.SetConsoleOutputCP(936)
    screens = set()

    def watch():
        text, length = ctypes.create_unicode_buffer(4000), ctypes.c_ulong()
        while True:
            windows.ReadConsoleOutputCharacterW(console, text, len(text), 0, ctypes.byref(length))
            screens.add(text[: length.value])
            time.sleep(0.05)

    threading.Thread(target=watch, daemon=True).start()
    try:
        main(sys.argv[1:])
    finally:
        time.sleep(0.3)
        Path("screens.txt").write_text("\\n".join(list(screens)), "utf-8")
"""


@pytest.mark.skipif(not ON_WINDOWS, reason="only Windows has such a console")
def test_a_windows_console_gets_a_bar_and_no_escape_codes():
    slow = "training.batch_size=1", "run.dir=café"
    command = [sys.executable, write("shown.py", ON_A_CONSOLE), "train", quick_config(), *slow]
    assert subprocess.call(command, **ON_ITS_OWN) == 0
    shown = Path("screens.txt").read_text("utf-8")
    assert all(text in shown for text in (" left", "images/s", "Results are in café")), shown
    assert "\x1b" not in shown
    assert read_json("café/summary.json")["status"] == "finished"
