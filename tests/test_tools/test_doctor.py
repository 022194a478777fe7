"""`crosstrain doctor`, with broken packages on the path and a Docker engine of our own on 127.0.0.1."""

import hashlib
import json
import os
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from framework import Config
from framework.cli import main
from framework.host import container
from framework.host.processes import Probe, ProbeResult
from framework.host.system import os_name
from framework.tools import doctor
from support import ON_WINDOWS, ROOT, config_of, python, wait_for, write

COMPOSE = ProbeResult({"command": "docker", "version": "2.40.3"})
# Enough for the checks, without seconds of import.
SMALL_TORCH = """
    from types import SimpleNamespace as _Part
    __version__, version = "2.9.1+cpu", _Part(cuda=None, hip=None)
    cuda = _Part(is_available=bool, get_arch_list=list)
    backends = _Part(mps=_Part(is_available=bool))
"""


class Engine(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        body = json.dumps(self.server.info if self.path.endswith("/info") else {"ApiVersion": "1.45"})
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def engine(monkeypatch, tmp_path):
    """No test reaches this machine's own Docker."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Engine) as server:
        server.asked = []
        server.info = {"ServerVersion": "27.1.1", "OSType": "linux", "NCPU": 4, "MemTotal": 8 * 10**9}
        monkeypatch.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("DOCKER_CONFIG", str(write(tmp_path / "own-docker/config.json", "{}").parent))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in "DOCKER_CONTEXT", "DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH":
            monkeypatch.delenv(name, raising=False)
        # For a loaded machine.
        monkeypatch.setattr(doctor, "_PROBE_SECONDS", 300)
        monkeypatch.setattr(doctor, "_TORCH_PROBE_SECONDS", 300)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def plant(monkeypatch, **modules):
    for name, code in modules.items():
        write(f"planted/{name}.py", code)
    monkeypatch.syspath_prepend(Path("planted").absolute())


def run_doctor(capfd, *arguments, status=0):
    with pytest.raises(SystemExit) as stop:
        main(["doctor", *arguments])
    assert stop.value.code == status
    return capfd.readouterr()


def by_name(output):
    answer = json.loads(output)
    for check in answer["checks"]:
        assert bool(check["cure"]) == (check["status"] != "ok"), check
    assert answer["ok"] == all(check["status"] != "problem" for check in answer["checks"])
    return {check["name"]: SimpleNamespace(**check) for check in answer["checks"]}


def test_it_checks_the_real_torch_and_the_engine_and_makes_no_folder(capfd, engine):
    import torch

    output = run_doctor(capfd, "--json").out
    checks = by_name(output)
    assert json.loads(output)["format"] == 1
    assert list(checks) == [
        *("torch", "torchvision", "gpu", "cpu", "memory", "shared_memory"),
        *(
            "runs_folder",
            "data_folder",
            "cache_folder",
            "start_method",
            "docker",
            "compose",
            "nvidia_runtime",
        ),
    ]
    assert {checks[name].status for name in ("torch", "torchvision", "start_method", "docker")} == {"ok"}
    assert torch.__version__ in checks["torch"].finding
    assert "Engine 27.1.1" in checks["docker"].finding
    assert "/v1.45/info" in engine.asked
    assert not {"runs", "data"} & set(os.listdir())  # noqa: PTH208


@pytest.mark.windows
def test_it_answers_with_no_package_working_in_a_cp1252_pipe():
    write("planted/torch.py", "import os\nos.write(1, b'noise')\nraise OSError('libcudart \\u8bad is gone')")
    for name in "docker", "pynvml":
        write(f"planted/{name}.py", f"raise ModuleNotFoundError(\"No module named '{name}'\")")
    path = os.pathsep.join(["planted", str(ROOT)])
    script = (
        "from framework.tools import doctor; doctor._PROBE_SECONDS = doctor._TORCH_PROBE_SECONDS = 300\n"
        "from framework.cli import main; main()"
    )
    variables = {**os.environ, "PYTHONPATH": path, "PYTHONIOENCODING": "cp1252"}
    done = python("-c", script, "doctor", env=variables)
    assert done.returncode == 0
    assert done.stderr == ""
    assert "noise" not in done.stdout
    assert "torch can't be imported: OSError: libcudart \\u8bad is gone." in done.stdout
    assert "without nvidia-ml-py" in done.stdout


@pytest.mark.parametrize(
    ("code", "finding"),
    [
        ("import faulthandler; faulthandler._sigsegv()", "the process " if ON_WINDOWS else "SIGSEGV"),
        ("raise SystemExit(3)", "SystemExit: 3"),
    ],
)
def test_a_torch_that_ends_its_process_is_a_finding(monkeypatch, code, finding):
    plant(monkeypatch, torch=code)
    (found,) = doctor.judge_packages(Probe(doctor.ask_torch, 300).answer())
    assert found.status == "problem"
    assert finding in found.finding
    assert "torch torchvision" in found.cure


def test_a_torch_that_hangs_is_ended(monkeypatch):
    plant(monkeypatch, torch="import os, time\nos.mkdir(f'hung-{os.getpid()}')\ntime.sleep(600)")
    probe = Probe(doctor.ask_torch, 1)
    wait_for(lambda: any(Path().glob("hung-*")))
    child = psutil.Process(int(next(Path().glob("hung-*")).name[5:]))
    (found,) = doctor.judge_packages(probe.answer())
    assert found.status == "problem"
    assert "did not answer within 1 seconds" in found.finding
    wait_for(lambda: not child.is_running())


def test_a_torchvision_of_another_torch_gets_the_one_that_fits(monkeypatch):
    mismatch = "raise RuntimeError('operator torchvision::nms does not exist')"
    plant(monkeypatch, torch=SMALL_TORCH, torchvision=mismatch)
    torch, vision = doctor.judge_packages(Probe(doctor.ask_torch, 300).answer())
    assert torch.status == "ok"
    assert vision.status == "problem"
    assert "torchvision::nms" in vision.finding
    assert vision.cure.endswith('"torchvision==0.24.*" --index-url https://download.pytorch.org/whl/cpu')


def test_in_the_container_docker_is_not_asked_and_a_broken_default_config_is_a_finding(
    capfd, monkeypatch, engine
):
    plant(monkeypatch, torch=SMALL_TORCH, torchvision="__version__ = '0.24.1'")
    monkeypatch.setenv("CROSSTRAIN_CONTAINER", "1")
    write("configs/config.yaml", "sed: 1")
    write("runs", "a file")
    checks = by_name(run_doctor(capfd, "--json").out)
    assert checks["docker"].status == "ok"
    assert engine.asked == []
    assert checks["config"].status == "problem"
    assert "Did you mean seed?" in checks["config"].finding
    assert checks["runs_folder"].status == "problem"
    assert "RUNS_DIR" in checks["runs_folder"].cure


def test_a_config_that_is_named_must_be_right(capfd):
    output = run_doctor(capfd, "missing.yaml", "--json", status=2)
    assert output.out == ""
    assert "missing.yaml" in output.err


@pytest.mark.parametrize(("listens", "words"), [(False, "ConnectionRefusedError"), (True, "timed out")])
def test_an_engine_that_is_down_or_hangs_is_a_note(monkeypatch, listens, words):
    # Windows takes two seconds to refuse.
    monkeypatch.setattr(container, "SECONDS_FOR_REQUEST", 0.3 if listens else 60)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        monkeypatch.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{port.getsockname()[1]}")
        facts = next(asking := container.ask_engine())
        with pytest.raises(OSError, match=r".") as raised:
            next(asking)
    found, _ = doctor.judge_docker(ProbeResult(facts, f"{raised.typename}: {raised.value}"), COMPOSE, gpus=0)
    assert found.status == "note"
    assert words in found.finding
    assert ("restart" in found.cure.lower()) == listens


@pytest.mark.parametrize(
    ("info", "gpus", "statuses"),
    [
        ({"Runtimes": {"runc": {}}}, 0, ["ok", "ok", "ok"]),
        ({"Runtimes": {"runc": {}}}, 1, ["ok", "ok", "note"]),
        ({"Runtimes": {"runc": {}, "nvidia": {}}}, 1, ["ok", "ok", "ok"]),
        ({"DiscoveredDevices": [{"Source": "cdi", "ID": "nvidia.com/gpu=all"}]}, 1, ["ok", "ok", "ok"]),
        ({"OSType": "windows"}, 0, ["note", "ok", "ok"]),
    ],
)
def test_the_nvidia_runtime_is_missed_only_beside_a_card(engine, info, gpus, statuses):
    engine.info |= info
    where, what = container.ask_engine()
    assert [
        found.status for found in doctor.judge_docker(ProbeResult(where | what), COMPOSE, gpus)
    ] == statuses


def test_the_engine_is_chosen_as_the_docker_command_does():
    for name, port in ("desktop", 1), ("other", 2):
        meta = {"Name": name, "Metadata": {}, "Endpoints": {"docker": {"Host": f"tcp://127.0.0.1:{port}"}}}
        write(
            f"own-docker/contexts/meta/{hashlib.sha256(name.encode()).hexdigest()}/meta.json",
            json.dumps(meta),
        )
    write("own-docker/config.json", '{"currentContext": "desktop"}')
    choices = {}, {"DOCKER_CONTEXT": "other"}, {"DOCKER_CONTEXT": "other", "DOCKER_HOST": "tcp://127.0.0.1:3"}
    assert [container.endpoint(variables)["base_url"][-1] for variables in choices] == ["1", "2", "3"]
    with pytest.raises(LookupError, match="no context gone"):
        container.endpoint({"DOCKER_CONTEXT": "gone"})


@pytest.mark.parametrize(
    ("line", "finding"), [("echo v2.40.3", "Compose 2.40.3."), ("exit 1", "not installed")]
)
def test_compose_is_asked_through_the_docker_command(monkeypatch, line, finding):
    name, head = ("docker.bat", "@echo off") if ON_WINDOWS else ("docker", "#!/bin/sh")
    write(f"bin/{name}", f"{head}\n{line}\n").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()))
    command, version = container.ask_compose()
    down = ProbeResult({"address": "ssh://me:secret@127.0.0.1"}, "refused")
    engine, compose = doctor.judge_docker(down, ProbeResult(command | version), gpus=0)
    assert finding in compose.finding
    assert "secret" not in engine.finding


def test_no_docker_at_all_is_one_note(monkeypatch):
    monkeypatch.setenv("PATH", "nowhere")
    (facts,) = container.ask_compose()
    (found,) = doctor.judge_docker(
        ProbeResult({"address": "tcp://127.0.0.1:1"}, "refused"), ProbeResult(facts), gpus=1
    )
    assert found.status == "note"
    assert "not installed" in found.finding


def folders(*overrides):
    found = doctor.ask_disks(doctor.folders_of(config_of(*overrides)))
    return {name: finding for facts in found for name, finding in facts.items()}


def test_a_full_disk_matters_only_where_a_run_writes(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=20e6))
    found = folders("run.dir=out/one", f"data.root={write('table.csv')}")
    assert [one.status for one in found.values()] == ["problem", "ok", "problem"]
    assert "20 MB" in found["runs_folder"].finding
    assert "run.dir" in found["runs_folder"].cure


@pytest.mark.skipif(ON_WINDOWS, reason="Windows has no such mounts")
def test_data_on_a_windows_drive_is_named_with_its_fix(monkeypatch):
    drive = write("c/pets/a.jpg").resolve().parent.parent
    mount = SimpleNamespace(device="C:\\", mountpoint=str(drive), fstype="9p", opts="rw,aname=drvfs")
    monkeypatch.setattr(psutil, "disk_partitions", lambda **_: [mount])
    found = folders(f"training.platform_settings.{os_name()}.data_root=c/pets")["data_folder"]
    assert found.status == "note"
    assert "a Windows drive" in found.finding
    assert "WSL" in found.cure


def test_a_folder_that_hangs_is_named():
    answer = ProbeResult({"runs_folder": folders()["runs_folder"]}, "it did not answer", hung=True)
    _, found = doctor.judge_disks(answer, config_of("data.root=share"))
    assert found.name == "data_folder"
    assert found.status == "problem"
    assert found.finding[:5] == "share"


def test_a_quota_and_too_many_threads(monkeypatch):
    for name, value in ("usable_cpus", 1), ("physical_cores", 16), ("cpu_quota", 1.5):
        monkeypatch.setattr(doctor, name, lambda value=value: value)
    found = doctor.check_cpus(Config())
    assert found.status == "note"
    assert "quota of 1.5" in found.finding
    assert "--cpus" in found.cure
    assert doctor.check_cpus(config_of("run.threads=16")).status == "problem"


@pytest.mark.parametrize(("free", "status"), [(5e8, "problem"), (8e9, "ok")])
def test_little_memory(monkeypatch, free, status):
    monkeypatch.setattr(doctor, "available_memory", lambda: free)
    assert doctor.check_memory().status == status


@pytest.mark.skipif(os_name() != "linux", reason="only Linux has /dev/shm")
def test_a_small_dev_shm_is_a_problem_only_for_several_gpus(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=64e6))
    assert [doctor.check_shared_memory(gpus).status for gpus in (0, 1, 2)] == ["note", "note", "problem"]
