"""The image and the Compose services, under a real engine. Run by `tox -e container`."""

import json
import os
import shutil
import subprocess
import sys
import uuid
from contextlib import contextmanager

import pytest

from framework.host.container import set_variable
from s3_support import LOGINS, WEED, needs_weed, variables, weed_arguments
from support import coloured_folders, copy_checkout, fake_cifar, read_json, wait_for, write

# As root, the checkout is given to an ordinary id, or ownership could not go wrong.
USER = (os.getuid() or 4321) if hasattr(os, "getuid") else None
linux_owners = pytest.mark.skipif(USER is None, reason="files have no Unix owner here")
SHORT = "extends: config.yaml\ntraining: {epochs: 1, batch_size: 32}\n"


class Project:
    def __init__(self, folder, name):
        self.folder, self.name = copy_checkout(folder), name
        self.shell = {}
        fake_cifar(folder / "data")
        write(folder / "configs/short.yaml", SHORT + "data: {mirrors: []}")
        write(folder / ".env", "CONFIG=configs/short.yaml\n")
        self.give_to_user()

    def give_to_user(self):
        if USER and os.getuid() == 0:
            for path in self.folder, *self.folder.rglob("*"):
                os.chown(path, USER, USER)

    def compose(self, *arguments, status=0, name=True):
        command = ["docker", "compose", *["-p", self.name] * name, *arguments]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        env = {key: value for key, value in os.environ.items() if key != "TRAIN_ON"} | self.shell
        done = subprocess.run(command, cwd=self.folder, env=env, encoding="utf-8", check=False, **pipes)
        assert done.returncode == status, done.stdout
        return done.stdout

    def up(self):
        return self.compose("up", "--exit-code-from", "train", "train")

    def services(self, *options):
        return json.loads(self.compose(*options, "config", "--format", "json"))["services"]

    def summary(self, runs="runs"):
        return read_json(max((self.folder / runs).glob("*/summary.json")))

    def override(self, **settings):
        write(self.folder / "docker-compose.override.yml", json.dumps({"services": {"train": settings}}))


@contextmanager
def checked_out(folder):
    made = Project(folder / "checkout", f"crosstrain-test-{uuid.uuid4().hex[:8]}")
    try:
        yield made
    finally:
        (made.folder / ".env").unlink(missing_ok=True)
        made.compose("--profile", "*", "down", "--volumes", "--rmi", "local", "--remove-orphans")


@pytest.fixture
def project(tmp_path):
    with checked_out(tmp_path) as made:
        yield made


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A fresh clone with no .env after `up`, and the output. Tests share it, so they change no file in it."""
    with checked_out(tmp_path_factory.mktemp("trained")) as made:
        (made.folder / ".env").unlink()
        made.shell = {"CONFIG": "configs/short.yaml", "TENSORBOARD_PORT": "0"}
        yield made, made.up()


def test_up_trains_with_no_env_file_and_the_output_is_the_host_users(trained):
    project, output = trained
    assert "Training on the CPU" in output
    assert "use-gpu" in output
    assert project.summary()["status"] == "finished"
    assert project.summary()["metrics"]["test/count"] == 20
    if USER:
        assert {path.stat().st_uid for path in project.folder.rglob("*")} == {USER}
    cached = project.compose("run", "--rm", "train", "sh", "-c", "ls ~/.cache/crosstrain/*/")
    assert "train-pixels.npy" in cached


def test_an_edit_and_a_new_dependency_are_used_without_installing_torch(project):
    project.compose("build", "train")
    pyproject, console = project.folder / "pyproject.toml", project.folder / "framework/report/console.py"
    # Spelt anew each time, or a warm engine would have the layer already, and install nothing.
    added = f'dependencies = ["trustme!=0.0.{uuid.uuid4().int}",'
    pyproject.write_text(pyproject.read_text().replace("dependencies = [", added, 1))
    console.write_text(console.read_text() + "\nimport trustme\nprint('edited, with', trustme.__name__)\n")
    output = project.up()
    installed = next(line for line in output.splitlines() if "Successfully installed" in line)
    assert "edited, with trustme" in output
    assert " torch-" not in installed


def test_crlf_line_ends_other_folders_read_only_data_and_a_cpu_quota(project, tmp_path):
    shutil.move(project.folder / "data", tmp_path / "my data")
    write(project.folder / ".env", "CONFIG=configs/short.yaml\nDATA_DIR=../my data\nRUNS_DIR=../out\n")
    project.override(cpus=1, volumes=["${DATA_DIR}:/workspace/data:ro"])
    for path in project.folder.rglob("*"):
        if path.is_file() and path.suffix != ".gz":
            path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    project.up()
    assert project.summary("../out")["platform"]["threads"] == 1
    if USER:
        made = [project.folder / "data", project.folder / "runs", *(tmp_path / "out").rglob("*")]
        assert {path.stat().st_uid for path in made} == {USER}


@pytest.mark.full
def test_a_quota_of_one_cpu_starts_no_worker(project):
    project.override(cpus=1)
    project.compose("run", "--rm", "train", "data.source=tests/project/own.py:noisy", "model.name=mlp")
    assert project.summary()["platform"]["workers"] == 0


@linux_owners
def test_an_id_with_no_account_is_told_that_it_cannot_write(trained):
    project, _ = trained
    refusal = project.compose("run", "--rm", "--user", "54321", "train", status=2)
    assert "runs: can't be written" in refusal
    assert "Traceback" not in refusal


@pytest.mark.full
@linux_owners
def test_an_id_with_no_account_trains(project):
    runs = project.folder / "runs"
    runs.mkdir()
    runs.chmod(0o777)
    project.compose("run", "--rm", "--user", "54321", "train")
    assert {path.stat().st_uid for path in runs.rglob("*")} == {54321}
    # For pytest, which may not be root, to clear up.
    project.compose("run", "--rm", "--user", "54321", "train", "sh", "-c", "rm -r runs/*")


@pytest.mark.full
def test_overrides_start_two_processes(project):
    project.compose("run", "--rm", "train", "training.max_steps=2", "run.processes=2")
    assert project.summary()["steps"] == 2
    assert project.summary()["platform"]["processes"] == 2


def test_overrides_and_other_commands(trained):
    project, _ = trained
    assert "configs/short.yaml: no faults" in project.compose("run", "--rm", "train", "check")
    assert "Did you mean seed?" in project.compose("run", "--rm", "train", "quickstart", "sed=1", status=2)


def test_the_test_service_runs_pytest(project):
    assert " passed" in project.compose("run", "--rm", "test", "pytest", "tests/test_cli/test_use_gpu.py")


def test_doctor_sees_the_containers_limits(project):
    project.override(cpus=1, shm_size="64mb")
    output = project.compose("run", "--rm", "train", "doctor", "--json")
    # Compose's own lines come before it.
    answer, _ = json.JSONDecoder().raw_decode(output[output.rindex('{\n  "format"') :])
    checks = {check["name"]: check for check in answer["checks"]}
    assert "under a quota of 1 CPU" in checks["cpu"]["finding"]
    names = "torch", "shared_memory", "runs_folder", "docker"
    assert [checks[name]["status"] for name in names] == ["ok", "note", "ok", "ok"]


def fragile_config(project, *plan, **settings):
    """26 steps, with the mishaps of tests/project/fragile.py."""
    mishaps = {"name": "tests/project/fragile.py:Mishaps", "args": {"plan": plan}}
    config = {
        "data": {"source": "digits", "mirrors": []},
        "model": {"name": "mlp"},
        "training": {"epochs": 2, "batch_size": 100},
        "callbacks": [mishaps],
        "run": {"threads": 1, "checkpoint_every_steps": 5},
    }
    write(project.folder / "configs/short.yaml", json.dumps(config | settings))


def test_up_continues_a_stopped_run_unless_the_settings_have_changed(project):
    data = {"source": "tests/project/own.py:noisy", "mirrors": []}
    training = {"epochs": 2, "batch_size": 4, "platform_settings": {"linux": {"num_workers": 2}}}
    same = {"data": data, "training": training, "run": {"threads": 1}}
    fragile_config(project, [7, 0, "await_sigterm"], **same)
    project.compose("up", "--detach", "train")
    wait_for((project.folder / "listening-7").exists)
    project.compose("stop")
    stopped = project.summary()
    assert stopped["status"] == "interrupted"
    assert stopped["steps"] == 7
    assert stopped["platform"]["workers"] == 2
    assert "Exited (143)" in project.compose("ps", "--all")

    fragile_config(project, [7, 0, "await_sigterm"], **same, seed=1)
    assert f"Starting a new run: the unfinished {stopped['run_dir']} has other settings (seed" in project.up()
    fragile_config(project, [7, 0, "await_sigterm"], **same)
    assert "Resuming after step 7" in project.up()
    folder = project.folder / stopped["run_dir"]
    summary = read_json(folder / "summary.json")
    assert summary["status"] == "finished"
    assert summary["steps"] == 22
    assert len(list(folder.parent.iterdir())) == 2
    base = read_json(folder / "run.json")["starts"][0]["environment"]["base_image"]
    assert f"ARG BASE_IMAGE={base}\n" in (project.folder / "Dockerfile").read_text()


def test_two_containers_train_together(project):
    fragile_config(project)
    output = project.compose("up", "node-a", "node-b")
    assert output.count("exited with code 0") == 2, output
    summary = project.summary()
    assert summary["status"] == "finished"
    assert summary["steps"] == 26
    assert summary["platform"]["processes"] == 2


@pytest.mark.full
def test_each_of_two_containers_is_killed_and_comes_back(project):
    nodes = "node-a", "node-b"
    fragile_config(project, [7, 0, "pause"], [12, 0, "pause"])
    project.compose("up", "--detach", *nodes)
    for step, node in (7, "node-b"), (12, "node-a"):
        wait_for((project.folder / f"mishap-{step}").exists)
        project.compose("kill", node)
        (project.folder / f"go-{step}").touch()
        project.compose("start", node)
    wait_for(lambda: not project.compose("--profile", "nodes", "ps", "--quiet").strip())
    states = project.compose("--profile", "nodes", "ps", "--all", "--format", "{{.Service}} {{.ExitCode}}")
    assert sorted(states.splitlines()) == ["node-a 0", "node-b 0"], project.compose("logs", *nodes)
    (folder,) = (project.folder / "runs").iterdir()
    summary = project.summary()
    assert summary["status"] == "finished"
    assert summary["steps"] == 26
    assert summary["platform"]["processes"] == 2
    assert [start["step"] for start in read_json(folder / "run.json")["starts"]] == [0, 5, 10]
    assert project.compose("logs", *nodes).count("A rank on another machine failed") == 2


UPLOAD = """
import pathlib, time, s3fs
system = s3fs.S3FileSystem(use_listings_cache=False)
for left in reversed(range(60)):
    try:
        system.makedirs("bucket", exist_ok=True)
        system.pipe({f"bucket/{path}": path.read_bytes() for path in pathlib.Path("shards").iterdir()})
        break
    except Exception:
        if not left:
            raise
        time.sleep(1)
"""


@needs_weed
@pytest.mark.skipif(sys.platform != "linux", reason="this machine's `weed` is run in a container")
@pytest.mark.full
def test_two_containers_train_from_object_storage_while_one_and_the_server_are_killed(project):
    nodes, folder = ("node-a", "node-b"), project.folder
    coloured_folders(folder / "photos", per_class=100)
    write(folder / "s3/logins.json", json.dumps(LOGINS))
    # A copy, as the engine may not see the folder that has it.
    shutil.copy(WEED, folder / "s3/weed")
    write(folder / "upload.py", UPLOAD)
    pyproject = folder / "pyproject.toml"
    pyproject.write_text(pyproject.read_text().replace("dependencies = [", 'dependencies = ["s3fs",', 1))
    server = {
        "extends": {"file": "docker-compose.yml", "service": "train"},
        "working_dir": "/workspace/s3",
        # Only its S3 port faces the project's own network, and none is published.
        "entrypoint": ["./weed", *weed_arguments(range(8333, 8341), s3_host="s3")],
        "user": str(USER or 0),
    }
    write(folder / "docker-compose.override.yml", json.dumps({"services": {"s3": server}}))
    project.give_to_user()
    project.shell = {**variables("http://s3:8333"), "no_proxy": "s3,node-a,node-b"}
    project.shell["AWS_ENDPOINT_URL_S3"] = "http://s3:8333"
    project.compose("up", "--detach", "s3")
    project.compose("run", "--rm", "train", "pack", "photos", "shards", "--samples", "10")
    project.compose("run", "--rm", "train", "python", "upload.py")

    data = {"source": "shards", "root": "shards", "image_size": 8}
    training = {"epochs": 2, "batch_size": 16}
    fragile_config(project, data=data, training=training)
    project.compose("up", *nodes)
    unbroken = project.summary()

    size = sum(path.stat().st_size for path in folder.glob("shards/*.tar"))
    data |= {"root": "s3://bucket/shards", "cache_limit": f"{size // 5}B"}
    fragile_config(project, [7, 0, "pause"], [17, 0, "pause"], data=data, training=training)
    project.compose("up", "--detach", *nodes)
    for step, victim in (7, "node-b"), (17, "s3"):
        wait_for((folder / f"mishap-{step}").exists)
        project.compose("kill", victim)
        (folder / f"go-{step}").touch()
        if victim == "s3":
            wait_for(lambda: "Trying again" in project.compose("logs", *nodes))
        project.compose("start", victim)
    wait_for(lambda: not project.compose("--profile", "nodes", "ps", "--quiet", *nodes).strip())
    summary = project.summary()
    assert summary["run_dir"] != unbroken["run_dir"], project.compose("logs", *nodes)
    assert summary["status"] == unbroken["status"] == "finished"
    assert summary["weights_sha256"] == unbroken["weights_sha256"]
    assert [start["step"] for start in read_json(folder / summary["run_dir"] / "run.json")["starts"]] == [
        0,
        5,
    ]


def test_tensorboard_serves_the_runs_on_this_machine_only(trained):
    project, _ = trained
    project.compose("up", "--detach", "tensorboard")
    assert project.compose("port", "tensorboard", "6006").startswith("127.0.0.1:")
    ask = """
import time, urllib.request
for _ in range(120):
    time.sleep(0.5)
    try:
        tags = urllib.request.urlopen("http://127.0.0.1:6006/data/plugin/scalars/tags").read()
    except OSError:
        continue
    if b"test/loss" in tags:
        break
print(tags)
"""
    assert "test/accuracy" in project.compose("exec", "-T", "tensorboard", "python", "-c", ask)


def test_train_on_gives_train_the_gpus_and_gpus_chooses_them(project):
    env_file, everything = project.folder / ".env", ("--profile", "*")
    env_file.unlink()
    before = project.services(*everything)
    assert [name for name, service in before.items() if "deploy" in service] == ["train-gpu", "use-gpu"]
    (reserved,) = before["train-gpu"]["deploy"]["resources"]["reservations"]["devices"]
    assert reserved["driver"] == "nvidia"
    assert reserved["capabilities"] == ["gpu"]
    told = [before[name]["environment"]["TRAIN_ON"] for name in ("train", "train-gpu", "node-a", "node-b")]
    assert told == ["cpu", "gpu", "cpu", "cpu"]

    # As Notepad saves it.
    env_file.write_bytes(b"\xef\xbb\xbfTRAIN_ON=cpu\r\n# mine\r\n")
    assert project.services(*everything) == before
    set_variable(env_file, "TRAIN_ON", "gpu")
    on_gpu = {key: before["train-gpu"][key] for key in ("deploy", "environment")}
    assert project.services(*everything) == before | {"train": before["train"] | on_gpu}
    assert list(project.services()) == ["train"]

    write(env_file, "TRAIN_ON=cuda\n")
    assert '"TRAIN_ON-cuda" not found' in project.compose("config", status=1)
    write(env_file, "GPUS=1,3\n")
    assert project.compose("run", "--rm", "train", "printenv", "CUDA_VISIBLE_DEVICES").endswith("1,3\n")


def test_use_gpu_leaves_env_alone_on_a_host_with_no_gpu(project):
    if shutil.which("nvidia-smi"):
        pytest.skip("this host may have a GPU")
    before = (project.folder / ".env").read_bytes()
    assert "could not select device driver" in project.compose("run", "--rm", "use-gpu", status=1)
    # With no reservation, Docker starts it, and our own check refuses.
    write(project.folder / "docker-compose.override.yml", "services: {use-gpu: {deploy: !reset null}}")
    assert "finds no GPU in the container" in project.compose("run", "--rm", "use-gpu", status=1)
    assert (project.folder / ".env").read_bytes() == before


IN_TIGHT_QUARTERS = """
import os, shutil, sys, torch
from torch.utils.data import DataLoader
from framework import PlatformAgnosticDataLoader

class Pictures:
    def __len__(self):
        return 512
    def __getitem__(self, index):
        return torch.full((3, 224, 224), float(index)), os.getpid()

def makers(kind, workers, **options):
    batches = list(kind(Pictures(), 64, num_workers=workers, **options))
    assert torch.cat([images[:, 2, -1, -1] for images, _ in batches]).tolist() == list(range(512))
    return len({int(pids[0]) for _, pids in batches} - {os.getpid()})

assert shutil.disk_usage("/dev/shm").total == 64 * 2**20
for method in "fork", "spawn":
    print(method, makers(PlatformAgnosticDataLoader, 2, multiprocessing_context=method))
print("of 8:", makers(PlatformAgnosticDataLoader, 8, multiprocessing_context="spawn") in range(1, 8))
try:
    makers(DataLoader, 2, timeout=20)
except RuntimeError:
    print("stock fails")
"""


@pytest.mark.full
def test_the_loader_in_64_mb_of_shared_memory_and_under_a_memory_limit(project):
    write(project.folder / "tight.py", IN_TIGHT_QUARTERS)
    project.override(shm_size="64m", mem_limit="2500m")
    output = project.compose("run", "--rm", "train", "python", "tight.py")
    for line in "fork 2", "spawn 2", "of 8: True", "of 8 workers", "stock fails":
        assert line in output, output


@pytest.fixture
def generated(project, tmp_path):
    # Compose can make no name for an image of this folder's.
    folder = tmp_path / "鸟"
    making = [sys.executable, "-m", "cookiecutter", "--no-input", "--config-file", "cookiecutter.yaml"]
    write("cookiecutter.yaml", "replay_dir: replay")
    subprocess.run([*making, project.folder, "project_name=鸟"], check=True)
    project.folder = (tmp_path / "niao").rename(folder)
    project.give_to_user()
    return project


def test_compose_reads_a_generated_project_and_its_switch(generated):
    assert generated.compose("config", "--services", name=False).split() == ["train"]
    write(generated.folder / ".env", "TRAIN_ON=gpu\n")
    assert "deploy" in generated.services()["train"]


@pytest.mark.full
def test_a_generated_project_trains_and_passes_its_tests(generated):
    project, folder = generated, generated.folder
    project.up()
    assert project.summary()["status"] == "finished"
    assert project.summary()["metrics"]["test/accuracy"] > 0.9
    assert " passed" in project.compose("run", "--rm", "test")
    project.compose("run", "--rm", "train", "export", project.summary()["run_dir"], "--format", "onnx")
    assert list(folder.rglob("*.onnx"))
    if USER:
        assert {path.stat().st_uid for path in folder.rglob("*")} == {USER}


def test_the_hosts_variables_and_its_loopback_reach_the_container(project):
    show = (
        "import os; print(*map(os.getenv, ['HF_TOKEN', 'MLFLOW_TRACKING_URI', 'https_proxy', 'HTTP_PROXY']))"
    )
    # In a container on the host's network, as the engine's host need not be where the tests run.
    serve = """
import socket, time
servers = [socket.create_server((address, 0)) for address in ("", "127.0.0.1")]
print(*(one.getsockname()[1] for one in servers))
time.sleep(120)
"""
    project.compose("build", "train")
    command = ["docker", "run", "--rm", "--name", project.name, "--network", "host", "--entrypoint", "python"]
    with subprocess.Popen(
        [*command, f"{project.name}-train", "-c", serve], stdout=subprocess.PIPE, text=True
    ) as servers:
        try:
            there, not_there = (f"http://localhost:{port}" for port in servers.stdout.readline().split())
            project.shell = {"HF_TOKEN": "made-up", "MLFLOW_TRACKING_URI": there}
            project.shell |= {"https_proxy": there, "http_proxy": not_there}
            said = project.compose("run", "--rm", "train", "python", "-c", show)
        finally:
            subprocess.run(["docker", "rm", "--force", project.name], check=False)
    token, tracker, proxy, unusable = said.splitlines()[-1].split()
    assert token == "made-up"
    assert tracker == proxy
    assert "localhost" not in tracker
    # Docker Desktop does reach the loopback.
    assert (unusable == "None") == ("HTTP_PROXY is on the host's loopback" in said)


def test_a_plain_build_holds_the_code_and_no_key_or_data(project):
    for name in ".env.local", "id_rsa", "keys/cloud.json", "scans/a.png", "secrets.yaml", "lib/.env":
        write(project.folder / name, "planted")
    for name in "lib/net.py", "experiments/a.yaml":
        write(project.folder / name, "# planted")
    image, short = f"{project.name}-standalone", ["quickstart", "training.max_steps=2"]
    project.override(image=image, build={"target": "standalone"})
    project.compose("build", "train")
    try:
        done = subprocess.run(["docker", "run", "--rm", image, *short], capture_output=True)
        found = subprocess.check_output(
            ["docker", "run", "--rm", image, "grep", "-rlx", "-E", "(# )?planted"]
        )
    finally:
        subprocess.run(["docker", "rmi", image], check=True)
    assert done.returncode == 0
    assert b"test/accuracy" in done.stdout
    assert sorted(found.split()) == [b"experiments/a.yaml", b"lib/net.py"]
