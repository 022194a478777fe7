"""Each problem is planted in a real run, and the advice must name that one alone."""

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pynvml
import pytest
import torch

from framework.data.image_files import ImageFiles
from framework.engine import timing, trainer
from framework.engine.prefetch import Costs
from framework.engine.timing import Growth, Spread
from framework.host import resources
from framework.host.errors import InputError
from framework.host.resources import Stopwatch, ThreadTime, slow_mount
from framework.host.system import os_name
from framework.report import bottlenecks
from support import HALT, PROJECT, assert_same_run, coloured_folders, halted, read_json, run

HERE = f"training.platform_settings.{os_name()}"
on_linux = pytest.mark.skipif(os_name() != "linux", reason="only Linux tells")


def own(name):
    return f"{(PROJECT / 'planted.py').as_posix()}:{name}"


def planted(source="data", workers=0, **args):
    data = f"data.source={own(source)}", f"data.args={json.dumps(args)}", f"{HERE}.num_workers={workers}"
    return *data, f"model={{name: '{own('Net')}', args: {{}}}}", "training.batch_size=4", "training.epochs=1"


def findings(summary):
    assert len(summary["advice"]) == len(summary["measured"]["findings"])
    return [name for name in summary["measured"]["findings"] if name != "cpu_contention"]


@pytest.fixture(autouse=True)
def _other_tests_are_no_contention(monkeypatch):
    monkeypatch.setattr(bottlenecks, "_MIN_OTHERS_SHARE", 1.0)


@pytest.mark.windows
def test_a_healthy_run_has_its_figures_and_stays_quiet(capsys):
    summary = run("run.dir=out")
    measured, steps = summary["measured"], summary["measured"]["step_seconds"]
    assert findings(summary) == []
    assert measured["steps"] == 25
    assert read_json("out/summary.json") == summary
    assert 0 <= measured["disk_wait_share"] <= summary["data_wait_share"] < 1
    assert 0 < steps["p10"] <= steps["median"] <= steps["p90"] <= steps["max"]
    assert min(measured["seconds"].values()) > 0
    assert sum(measured["seconds"].values()) == pytest.approx(summary["seconds"], rel=0.25, abs=0.5)
    assert measured["memory_bytes"] > 5e7
    assert measured["gpu_use"] is None
    assert measured["gpu_memory_bytes"] is None
    lines = capsys.readouterr().out.splitlines()
    assert lines[-3].startswith("Verdict healthy: ")
    assert lines[-2] == f"Report  {Path('out', 'report.html')}"


@pytest.mark.full_after_first
@pytest.mark.parametrize("workers", [0, 2])
def test_a_slow_disk(workers, capsys):
    summary = run(*planted(workers=workers, steps=20 + 20 * workers, fault="sleep", amount=0.015))
    assert findings(summary) == ["slow_disk"]
    assert summary["data_wait_share"] >= summary["measured"]["disk_wait_share"] > 0.25
    assert f"Set {HERE}.num_workers=" in summary["advice"][0]
    assert f"Advice  {summary['advice'][0]}" in capsys.readouterr().out


@pytest.mark.full_after_first
@pytest.mark.parametrize(("workers", "hint"), [(0, "num_workers=2"), (2, "num_workers won't help")])
def test_a_heavy_transform(workers, hint, monkeypatch):
    monkeypatch.setattr(bottlenecks, "cpus_per_rank", lambda: 2)
    monkeypatch.setattr(timing, "usable_cpus", lambda: 2)
    summary = run(*planted(workers=workers, steps=14 + 8 * workers, fault="burn", amount=0.02))
    assert findings(summary) == ["heavy_preprocessing"]
    assert hint in summary["advice"][0]
    assert summary["measured"]["cpu_share"] > 0.01


@pytest.mark.full_after_first
@pytest.mark.parametrize(
    ("fault", "place"), [("burn", "loading one"), ("sleep", "disk"), ("cost", "model's step")]
)
def test_uneven_batches(fault, place):
    summary = run(*planted(steps=48, fault=fault, amount=0.08, only=12), "model.args.seconds=0.004")
    assert findings(summary) == ["uneven_batches"]
    assert place in summary["advice"][0]


def test_short_last_batches_are_not_uneven(monkeypatch):
    monkeypatch.setattr(bottlenecks, "MAX_WAIT_SHARE", 0.99)
    chosen = "training.batch_size=13", "training.epochs=8"
    summary = run(*planted(steps=7, fault="sleep", amount=0.005), *chosen)
    assert summary["measured"]["seconds"]["data_wait"] > bottlenecks._MIN_LOST_SECONDS
    assert "uneven_batches" not in findings(summary)


@pytest.mark.full_after_first
@pytest.mark.parametrize(
    ("args", "found"),
    [({"steps": 40}, ["memory_growth"]), ({"steps": 16}, []), ({"steps": 40, "mapped": True}, [])],
    ids=["leak", "plateau", "mapped file"],
)
def test_a_leak(args, found, monkeypatch):
    # Where a reading is slow, as under Wine, so short a run would get too few.
    monkeypatch.setattr(timing, "REST", 0)
    Path("pages").write_bytes(bytes(8_000_000))
    summary = run(*planted(steps=40), f"callbacks={json.dumps([{'name': own('Hoarder'), 'args': args}])}")
    assert findings(summary) == found
    assert all("training process's memory kept growing, by about" in one for one in summary["advice"])


def test_a_leak_in_a_worker_counts_in_the_memory_of_the_tree(monkeypatch):
    monkeypatch.setattr(timing, "SECONDS_TO_FIRST_SURVEY", 1000)
    monkeypatch.setattr(timing, "REST", 0)
    chosen = planted(workers=1, steps=40, fault="leak", amount=2_000_000)
    before = resources.memory_with([])[0]
    summary = run(*chosen, "model.args.seconds=0.05")
    assert findings(summary) == ["memory_growth"]
    assert "workers' memory" in summary["advice"][0]
    assert summary["measured"]["memory_bytes"] > before + 2e8


def test_a_survey_finds_a_child_that_is_no_worker(monkeypatch):
    monkeypatch.setattr(timing, "SECONDS_TO_FIRST_SURVEY", 0)
    holding = [sys.executable, "-c", "held = b'x' * 300_000_000; print(flush=True); input()"]
    alone = run()["measured"]["memory_bytes"]
    with subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        summary = run()
        child.communicate(b"\n")
    assert summary["measured"]["memory_bytes"] > alone + 2e8


@pytest.mark.parametrize(
    ("args", "more", "name"),
    [
        ({}, [], "13"),
        ({"value": "inf"}, ["training.accumulation_steps=3"], "13"),
        ({"unreadable": 5}, ["data.on_error=skip", "training.batch_size=24", "training.epochs=2"], "13"),
        ({"stream": True}, [], "13 of the stream"),
    ],
)
def test_a_nan_at_a_known_sample(args, more, name, caplog):
    try:
        run(*planted("spoilt", **args), "training.batch_size=12", "run.dir=out", *more)
        output = caplog.text
    except InputError as error:
        output = str(error)
    summary, message = read_json("out/summary.json"), f"There is NaN or infinity in sample {name}."
    assert findings(summary)[0] == "not_finite"
    assert summary["advice"][0].startswith(message)
    assert message in output


def test_a_sample_whose_loss_is_not_finite_is_found_without_a_trace_in_the_result(monkeypatch):
    chosen = *planted("spoilt", value=-1e-4), f"task.name={own('Logarithm')}", "training.epochs=2"
    searched = run(*chosen)
    assert "a loss that is not finite for sample 13." in searched["advice"][0]
    monkeypatch.setattr(trainer, "find_bad_samples", lambda *_: {})
    unsearched = run(*chosen)
    assert_same_run(searched, unsearched)
    assert "no single sample" in unsearched["advice"][0]


def test_a_resumed_run_measures_its_own_steps_and_remembers_the_sample():
    chosen = *planted("spoilt", stream=True, value=-1e-4), f"task.name={own('Logarithm')}"
    chosen += ("training.max_steps=6",)
    halted("step 4 SIGTERM", *chosen)
    summary = run(HALT, "run.dir=out", *chosen)
    assert summary["measured"]["steps"] == 1
    assert "sample 13 of the stream." in summary["advice"][0]


def test_the_start_of_workers_and_evaluation_are_no_waiting():
    started, scored = run(*planted("slow_to_start", workers=2)), run(*planted(steps=8, val=12))
    for summary, phase, least in (started, "startup", 2), (scored, "evaluation", 1.2):
        seconds = summary["measured"]["seconds"]
        assert findings(summary) == []
        assert seconds[phase] >= least > 2 * seconds["data_wait"]


def test_a_slow_stream_in_micro_batches_is_not_uneven():
    chosen = planted(steps=30, fault="sleep", amount=0.015, stream=True)
    assert findings(run(*chosen, "training.accumulation_steps=2")) == ["slow_disk"]


def test_waits_for_later_micro_batches_count():
    summary = run(*planted(steps=16, fault="sleep", amount=0.015), "training.accumulation_steps=2")
    assert findings(summary) == ["slow_disk"]
    assert summary["measured"]["seconds"]["data_wait"] >= 15 * 0.06


@pytest.mark.full
def test_a_starved_rank_shows_though_it_is_not_the_main_one():
    chosen = planted(steps=16, fault="sleep", amount=0.08, rank=1)
    summary = run(*chosen, "run.processes=2")
    assert findings(summary) == ["slow_disk"]
    assert "on rank 1" in summary["advice"][0]


def test_a_stream_is_not_told_to_add_workers():
    summary = run(*planted(workers=1, steps=20, fault="sleep", amount=0.015, stream=True))
    assert findings(summary) == ["slow_disk"]
    assert "A stream has one reader" in summary["advice"][0]


@on_linux
def test_shared_memory_holds_the_workers_batches():
    coloured_folders("data/train", per_class=6)
    chosen = "data.source=folder", "data.image_size=64", "training.batch_size=8", "training.epochs=1"
    alone, helped = (
        run(*chosen, f"{HERE}.num_workers={n}")["measured"]["shared_memory_bytes"] for n in (0, 1)
    )
    assert helped >= alone + 8 * 3 * 64 * 64 * 4


def mounted(monkeypatch, *mounts):
    """Lines of /proc/self/mounts, which psutil then reads."""
    Path("proc/self").mkdir(parents=True)
    Path("proc/self/mounts").write_text("".join(f"{line} 0 0\n" for line in ["/dev/sda / ext4 rw", *mounts]))
    # Older releases read this too, even when asked for every mount.
    Path("proc/filesystems").write_text("\text4\n")
    partitions = psutil.disk_partitions

    def from_the_file(all):
        with monkeypatch.context() as patch:
            patch.setattr(psutil, "PROCFS_PATH", str(Path("proc").resolve()))
            return partitions(all)

    monkeypatch.setattr(psutil, "disk_partitions", from_the_file)


@on_linux
def test_the_verdict_names_a_windows_drive_under_docker_desktop_and_the_fix(monkeypatch):
    coloured_folders("my data/train", per_class=16)
    place = str(Path("my data").resolve()).replace(" ", r"\040")
    mounted(monkeypatch, rf"C:\134 {place} 9p rw,noatime,aname=drvfs;path=C:\;uid=0,trans=fd")
    monkeypatch.setattr(ImageFiles, "held", lambda *_: time.sleep(0.015))
    chosen = "data.source=folder", "data.root=my data", "data.image_size=8", f"{HERE}.num_workers=0"
    summary = run(*chosen, "training.batch_size=8")
    assert findings(summary) == ["slow_disk"]
    for words in (
        "my data is on a slow mount: a Windows drive",
        "9p",
        "into WSL's own",
        f"{HERE}.preload=true",
    ):
        assert words in summary["advice"][0]


@on_linux
def test_the_deepest_mount_decides(monkeypatch):
    kinds = {"/a": "fuse.grpcfuse", "/a/volume": "ext4", "/b": "nfs4", "/c": "virtiofs"}
    mounted(monkeypatch, *(f"source {place} {kind} rw" for place, kind in kinds.items()))
    assert [slow_mount(Path(place)) for place in ("/a/volume/x", "/ab")] == [None, None]
    for place, words in (
        ("/a/x", "Docker volume"),
        ("/b", "network file system (nfs4"),
        ("/c/x", "virtiofs at /c"),
    ):
        assert words in slow_mount(Path(place))


class Nvml:
    """The C functions, for a machine whose first card is busy and whose second is the run's."""

    def __init__(self, use):
        self.uses, self.open = {b"GPU-first": 100, b"GPU-second": use}, 0

    def call(self, name, *arguments):
        self.open += {"nvmlInitWithFlags": 1, "nvmlShutdown": -1}.get(name, 0)
        if name == "nvmlDeviceGetHandleByUUID":
            self.use = self.uses[arguments[0].value]
        elif name == "nvmlDeviceGetUtilizationRates":
            if self.use is None:
                return pynvml.NVML_ERROR_NOT_SUPPORTED
            arguments[1]._obj.gpu = self.use
        return pynvml.NVML_SUCCESS


@pytest.mark.parametrize(("use", "found"), [(40, ["gpu_idle"]), (95, []), (None, [])])
def test_gpu_use_is_read_from_the_card_in_use(use, found, monkeypatch):
    library = Nvml(use)
    monkeypatch.setattr(pynvml, "nvmlLib", library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", lambda name: lambda *a: library.call(name, *a))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="second"))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 10**9)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda _: 2 * 10**9)
    monitor, gpu = timing.ResourceMonitor, torch.device("cuda", 0)
    monkeypatch.setattr(timing, "ResourceMonitor", lambda managers, _: monitor(managers, gpu))
    monkeypatch.setattr(timing, "SECONDS_BETWEEN_GPU_READINGS", 0)
    for name in "REST", "LONG_REST":
        monkeypatch.setattr(timing, name, 0)
    summary = run(*planted(steps=12), "model.args.seconds=0.02")
    measured = summary["measured"]
    assert findings(summary) == found
    assert measured["gpu_memory_bytes"] == 2 * 10**9
    assert library.open == 0
    assert measured["gpu_use"] == (use and use / 100)


def test_broken_gauges_cost_only_their_figures(monkeypatch):
    def broken(*_):
        raise psutil.AccessDenied(os.getpid())

    for name in "private_memory", "memory_with":
        monkeypatch.setattr(timing, name, broken)
    summary = run()
    assert summary["status"] == "finished"
    assert summary["measured"]["memory_bytes"] is None
    assert findings(summary) == []


def test_a_run_of_one_step_has_no_share_but_its_memory():
    summary = run("training.max_steps=1")
    assert summary["data_wait_share"] is None
    assert findings(summary) == []
    assert summary["measured"]["memory_bytes"] > 0


def test_waiting_for_a_core_is_no_jump():
    costs = Costs(count=100)
    for number in range(100):
        cost = ThreadTime(0.01 + 0.1 * (number % 2), 0.01, 0.1 * (number % 2))
        costs.add(cost)
        costs.compare(cost)
    assert costs.jumps == 0
    assert costs.blocked == pytest.approx(0)


def test_quick_spans_are_split_seldom_but_fairly(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for name in "perf_counter", "thread_time":
        monkeypatch.setattr(resources, name, lambda: clock.now)
    watch, timed = Stopwatch(), []
    for number in range(300_000):
        watch.start()
        clock.now += 0.005 if number % 10 == 0 else 0.0005
        timed += [cost.seconds] if (cost := watch.stop()) else []
    assert len(timed) < 1.2 * clock.now / resources.SECONDS_BETWEEN_SPLITS
    assert sum(timed) / len(timed) == pytest.approx(0.00095, rel=0.15)


def test_long_runs_keep_their_figures_in_little_memory():
    spread, leak, noise, draw = Spread(), Growth(), Growth(), random.Random(0)
    for step in range(1, 50_001):
        spread.pending.append(step / 1e6)
        leak.add(step / 100, step, 3000 * step + draw.randrange(10**7))
        noise.add(step / 100, step, min(step, 15_000) * 10**5 + draw.randrange(10**8))
    assert spread.figures() == pytest.approx(
        {"median": 0.025, "p10": 0.005, "p90": 0.045, "max": 0.05}, rel=0.01
    )
    assert leak.per_step() == pytest.approx(3000, rel=0.1)
    assert noise.per_step() == 0
    assert len(leak._points) <= 40
    assert spread.pending == []
