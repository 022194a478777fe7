"""Real debuggers stop in __getitem__ during `crosstrain train`, though the config asks for workers.

The tests play the editor, on a port of their own.
"""

import json
import logging
import socket
import subprocess
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from urllib.parse import unquote

import pytest

from support import ROOT, own, python, quick_config, read_json, run, write

# Only a training batch reads sample 13: the record of the data, which the main process takes, does not.
DATA = """
import torch

class Samples:
    def __len__(self):
        return 16
    def __getitem__(self, index):
        if index == 13:
            pass
        return torch.rand(4), index % 3

def data():
    return {"train": Samples()}
"""
LINE = 8
SETTINGS = [
    *("data.source=mine.py:data", f"model.name={own('Net')}", "training.batch_size=8", "training.epochs=1"),
    *(f"training.platform_settings.{name}.num_workers=2" for name in ("linux", "windows", "macos")),
    "run.dir=out",
]
TRAIN = [ROOT / "train.py", "quick.yaml", *SETTINGS]
SECONDS = 600


@pytest.fixture(autouse=True)
def data_file(_own_folder):
    quick_config()
    return write("mine.py", DATA).resolve()


def assert_finished(output):
    assert "A debugger is attached, so the loader uses no workers" in output
    assert read_json("out/summary.json")["status"] == "finished"


def test_pdb(data_file):
    commands = f"break {data_file}:{LINE}\ncontinue\np 'stopped at', index\nclear 1\ncontinue\nquit\n"
    # Restarts would put the run in another process.
    done = python("-m", "pdb", *TRAIN, "run.max_restarts=1", input=commands, timeout=SECONDS)
    assert "('stopped at', 13)" in done.stdout, done.stderr
    assert_finished(done.stderr)


@pytest.mark.full
def test_a_call_to_breakpoint_in_a_worker_needs_no_debugger_beforehand():
    write("mine.py", DATA.replace("pass", "breakpoint()"))
    done = python(*TRAIN, input="p 'stopped at', index\nquit\n", timeout=SECONDS)
    assert "('stopped at', 13)" in done.stdout
    assert "has a breakpoint" in done.stderr
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1] == "Stopped from the debugger."


@contextmanager
def debugged(words_for):
    """The connection that a debugger makes to its editor, as a file."""
    with socket.create_server(("127.0.0.1", 0)) as editor, Path("output").open("wb") as output:
        editor.settimeout(SECONDS)
        command = [sys.executable, *map(str, [*words_for(editor.getsockname()[1]), *TRAIN])]
        job = subprocess.Popen(command, stdout=output, stderr=output, stdin=subprocess.DEVNULL)
        try:
            with editor.accept()[0] as connection, connection.makefile("rwb") as channel:
                connection.settimeout(SECONDS)
                yield channel
            assert job.wait(SECONDS) == 0
        finally:
            job.kill()
    assert_finished(Path("output").read_text(errors="replace"))


@pytest.mark.full
def test_debugpy(data_file):
    numbers = count(1)

    def send(command, **arguments):
        body = json.dumps(
            {"seq": next(numbers), "type": "request", "command": command, "arguments": arguments}
        )
        channel.write(f"Content-Length: {len(body)}\r\n\r\n{body}".encode())
        channel.flush()

    def wait_for(name):
        while header := channel.readline():
            channel.readline()
            message = json.loads(channel.read(int(header.split(b":")[1])))
            if name in (message.get("event"), message.get("command")):
                return message.get("body")
        raise AssertionError(f"It ended before {name}:\n{Path('output').read_text(errors='replace')}")

    def ask(command, **arguments):
        send(command, **arguments)
        return wait_for(command)

    with debugged(
        lambda port: ["-m", "debugpy", "--connect", f"127.0.0.1:{port}", "--wait-for-client"]
    ) as channel:
        ask("initialize", adapterID="test")
        send("attach", justMyCode=True)
        wait_for("initialized")
        ask("setBreakpoints", source={"path": str(data_file)}, breakpoints=[{"line": LINE}])
        send("configurationDone")
        stop = wait_for("stopped")
        frame = ask("stackTrace", threadId=stop["threadId"])["stackFrames"][0]
        assert stop["reason"] == "breakpoint"
        assert frame["name"] == "__getitem__"
        assert frame["line"] == LINE
        assert ask("evaluate", expression="index", frameId=frame["id"])["result"] == "13"
        ask("setBreakpoints", source={"path": str(data_file)}, breakpoints=[])
        send("continue", threadId=stop["threadId"])
        wait_for("terminated")


@pytest.mark.full
def test_pydevd(data_file):
    """In the lines of numbered commands that PyCharm speaks."""
    run_, suspended, resume, set_break, remove_break, evaluate, version = 101, 105, 106, 111, 112, 113, 501
    numbers = count(1, 2)

    def send(command, *fields):
        channel.write("\t".join(map(str, [command, next(numbers), *fields])).encode() + b"\n")
        channel.flush()

    def wait_for(command):
        for line in channel:
            if line.startswith(b"%d\t" % command):
                return unquote(line.decode())
        raise AssertionError(f"It ended before {command}:\n{Path('output').read_text(errors='replace')}")

    def attribute(text, element):
        return text.split(f'<{element} id="')[1].split('"')[0]

    engine = find_spec("pydevd").origin
    with debugged(lambda port: [engine, "--client", "127.0.0.1", "--port", port, "--file"]) as channel:
        send(version, "1.1", "WINDOWS" if sys.platform == "win32" else "UNIX", "ID")
        send(set_break, 1, "python-line", data_file, LINE, "None", "None", "None")
        send(run_, "")
        stop = wait_for(suspended)
        assert f'stop_reason="{set_break}"' in stop
        assert 'name="__getitem__"' in stop
        thread = attribute(stop, "thread")
        send(evaluate, thread, attribute(stop, "frame"), "LOCAL", "'stopped at %d' % index", 1)
        assert "stopped at 13" in unquote(wait_for(evaluate))
        send(remove_break, "python-line", data_file, 1)
        send(resume, thread)
        channel.read()


def test_under_a_debugger_several_gpus_do_not_mean_several_processes(monkeypatch, caplog):
    monkeypatch.setattr("framework.engine.devices.choose_processes", lambda run: 4)
    monkeypatch.setattr("framework.runs.train.debugger_attached", lambda: True)
    with caplog.at_level(logging.WARNING):
        assert run("run.processes=auto")["platform"]["processes"] == 1
    assert "the run stays in this process" in caplog.text
