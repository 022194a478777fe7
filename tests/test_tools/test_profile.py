"""crosstrain profile. The search is tested on machines that are made up, and end to end on a real one."""

import random
import re
import sys
from pathlib import Path

import pytest

from framework import load_config, train
from framework.cli import main
from framework.config.layers import SHIPPED
from framework.host.system import os_name
from framework.runs.run_dir import unfinished_runs
from framework.tools import autotune, profiler
from framework.tools.autotune import Search, Throughput, worker_counts
from framework.tools.profiler import Setting, workload_of
from support import GAN, QUICK, callback, coloured_folders, config_of, own, quick_config, read_json, write

HERE = f"training.platform_settings.{os_name()}"
NO_WORKERS = f"{HERE}.num_workers=0"
FOLDER = "data.source=folder", "data.image_size=8", "training.batch_size=4"
CODE = """
    import time
    import torch
    from torch.utils.data import Subset

    def drag(image):
        time.sleep(0.03)
        return image

    def dragging():
        return drag

    class Points:
        def __init__(self, transform=None, pause=0.0):
            self.transform, self.pause = transform, pause
            self.classes, self.targets = ["even", "odd"], [0, 1] * 200

        def __len__(self):
            return 400

        def __getitem__(self, index):
            time.sleep(self.pause)
            point = torch.rand(1, 4, 4)
            return self.transform(point) if self.transform else point, index % 2

    def composed(version):
        from torchvision import transforms
        from torchvision.transforms import v2

        kit = v2 if version == 2 else transforms
        inner = kit.Compose([drag, lambda image: image])
        return {"train": Subset(Points(kit.Compose([kit.RandomHorizontalFlip(), inner])), range(9))}

    class SlowToStart(torch.nn.Linear):
        def __init__(self):
            super().__init__(16, 2)
            self.pauses = [1.6]

        def forward(self, points):
            time.sleep(self.pauses.pop() if self.pauses else 0)
            return super().forward(points.flatten(1))

    def plain():
        return {"train": Points(drag)}

    def sleeping():
        return {"train": Points(pause=0.05)}
"""


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(autotune, "TRIAL_SECONDS", 0.05)
    monkeypatch.setattr(profiler, "TIMED", (4, 60))
    monkeypatch.setattr(autotune, "MAX_WORKERS", 2)
    monkeypatch.setattr(autotune, "REPEATS", 1)
    write("mine.py", CODE)


@pytest.fixture
def profile(capsys):
    def command(*arguments, status=0):
        with pytest.raises(SystemExit) as ended:
            main(["profile", *map(str, arguments)])
        printed = capsys.readouterr()
        assert ended.value.code == status, printed.err
        return printed.err if status else printed.out

    return command


def stages(printed):
    table = printed.partition("share\n")[2].partition("  total")[0]
    return {name: float(ms.replace(",", "")) for name, ms in re.findall(r"  (.*?) +([\d,.]+) +\d+%", table)}


def test_it_leaves_a_trace_and_no_run_and_fires_no_callback(profile):
    printed = profile(quick_config(), callback("Fail"), "run.dir=out")
    (trace,) = Path("runs").iterdir()
    names = {event.get("name") for event in read_json(trace)["traceEvents"]}
    assert {"reading", "forward", "backward", "optimiser", "aten::addmm"} <= names
    assert trace.as_posix() in printed
    assert "aten::" in printed
    assert {"reading", "transfer", "forward", "backward", "optimiser"} <= set(stages(printed))
    assert list(unfinished_runs()) == []
    assert not Path("out").exists()
    assert list(Path().rglob("*.pt")) == []


def test_each_built_in_stage_is_named_and_a_slow_transform_is_the_slowest(profile):
    coloured_folders("data", per_class=6)
    augment = "{shift: 1, color: 0.2, erasing: 0.5, mixup: 0.2, transforms: [{name: 'mine.py:dragging'}]}"
    printed = profile(quick_config(), *FOLDER, NO_WORKERS, f"data.augment={augment}")
    named = "resized_crop", "color", "dragging", "flip", "shift", "normalisation", "erasing", "mixup"
    assert {"reading", "decoding", "collation", *(f"transform {name}" for name in named)} <= set(
        stages(printed)
    )
    assert "slowest stage is dragging" in printed


@pytest.mark.full_after_first
@pytest.mark.parametrize(
    "source", [["composed", "data.args.version=1"], ["composed", "data.args.version=2"], ["plain"]]
)
def test_a_slow_transform_of_ones_own_is_the_slowest(profile, source):
    settings = f"data.source=mine.py:{source[0]}", *source[1:], "training.batch_size=3", NO_WORKERS
    printed = profile(quick_config(), *settings)
    assert "slowest stage is drag." in printed
    # Three samples sleep for 30 ms each, give or take a tick of Windows' timer.
    assert stages(printed)["transform drag"] > 45
    assert ("transform RandomHorizontalFlip" in printed) == (source != ["plain"])
    assert "collation" in stages(printed)


def test_the_users_objects_are_put_back(profile):
    code = "import mine\nKEPT = mine.Points(mine.drag)\ndef source():\n    return {'train': KEPT}\n"
    write("kept.py", code)
    profile(quick_config(), "data.source=kept.py:source", "training.batch_size=2", NO_WORKERS)
    assert sys.modules["kept"].KEPT.transform is sys.modules["mine"].drag


@pytest.mark.parametrize(
    "settings",
    [
        GAN,
        (f"data.source={own('stream')}", f"model.name={own('Net')}", "training.batch_size=8"),
        (
            *(f"data.source={own('sentences')}", f"data.collate={own('pad')}"),
            *(f"model.name={own('bag_of_words')}", f"task.name={own('TextTask')}"),
        ),
        ("training.batch_size=5000", "training.epochs=1", "training.schedule.name=linear"),
        (
            "training.accumulation_steps=2",
            "training.optimizer.name=lbfgs",
            "training.optimizer.args.max_iter=2",
        ),
    ],
    ids=["gan", "stream", "dicts", "one step in all", "closure"],
)
def test_any_kind_of_run_can_be_profiled(profile, settings):
    assert {"reading", "forward", "backward", "optimiser"} <= set(
        stages(profile(quick_config(), NO_WORKERS, *settings))
    )


def test_of_several_processes_it_takes_one_share(profile):
    printed = profile(quick_config(), "run.processes=2")
    assert "batches of 50 " in printed
    assert "one of 2 processes" in printed


def test_a_wrong_setting_is_placed(profile):
    assert "argument model.name=resnet19" in profile(quick_config(), "model.name=resnet19", status=2)


def test_a_sleeping_dataset_gets_workers_and_trains_as_before(profile, caplog):
    blocks = "".join(f"    {name}: {{num_workers: 0}}  # Safe\n" for name in ("linux", "windows", "macos"))
    text = f"extends: {quick_config()}\ndata: {{source: 'mine.py:sleeping'}}\n"
    file = write(
        "c.yaml", f"{text}training:\n  batch_size: 2\n  max_steps: 3\n  platform_settings:\n{blocks}"
    )
    before, old = train(load_config(file)), file.read_text().splitlines()
    printed = profile(file, "--write", NO_WORKERS)
    assert load_config(file).training.platform_settings.here.num_workers in (1, 2), printed
    (changed,) = (now for was, now in zip(old, file.read_text().splitlines(), strict=True) if was != now)
    assert re.fullmatch(rf"    {os_name()}: {{num_workers: [12].*}}  # Safe", changed)
    assert f"The override {NO_WORKERS} would hide" in caplog.text
    assert train(load_config(file))["weights_sha256"] == before["weights_sha256"]


def test_tuning_alone_tries_preloading_and_writes_nothing(profile, monkeypatch):
    monkeypatch.setattr(autotune, "MAX_WORKERS", 0)
    coloured_folders("data")
    printed = profile(quick_config(), *FOLDER, NO_WORKERS, "--tune")
    assert set(re.findall(r"^  0 +- +(true|false) ", printed, re.MULTILINE)) == {"true", "false"}
    assert Path("quick.yaml").read_text().split() == QUICK.split()


def test_a_trial_of_preloading_that_holds_part_of_the_data_reads_no_file(monkeypatch):
    monkeypatch.setattr(profiler, "SECONDS_TO_PRELOAD", 0)
    root = coloured_folders("data", per_class=30)
    with workload_of(config_of(*FOLDER, "data.augment.mixup=0.2")) as work:
        setting = Setting(0, preload=True)
        with work.batches(setting) as (loader, _):
            files = loader.dataset.dataset.inputs
        assert 32 <= sum(bool(files.held(row)) for row in range(90)) < 36
        root.rename("away")
        assert autotune.measure_speed(work, setting, 0.05).samples_per_second > 0


def test_a_shipped_config_is_left_alone():
    before = (SHIPPED / "quickstart.yaml").read_bytes()
    try:
        told = autotune.write_to_config("quickstart", {"num_workers": 3})
    finally:
        if (after := (SHIPPED / "quickstart.yaml").read_bytes()) != before:
            (SHIPPED / "quickstart.yaml").write_bytes(before)
    assert after == before
    config = load_config(write("c.yaml", told.partition("\n\n")[2]))
    assert config.data.source == "digits"
    assert config.training.platform_settings.here.num_workers == 3


def machine(disk, decoding, step, cpus, noise=0.0, seed=0):
    """Each a batch's seconds. Every worker costs the step a little."""
    drawn = random.Random(seed)

    def measure(setting, noise=noise):
        workers, waits = setting.num_workers, disk * (not setting.preload)
        own = step * (1 + 0.01 * workers) * (0.8 if setting.pin_memory else 1)
        if workers:
            seconds = max(own, (waits + decoding) / workers, (decoding + own) / cpus)
        else:
            seconds = own + waits + decoding
        return Throughput(drawn.gauss(1, noise) / seconds, 1 - own / seconds, 0.0)

    return measure


def searched(measure, present, cpus):
    found = Search(measure, present, worker_counts(cpus, False, False), cpus, untunable=())
    found.run()
    return found


@pytest.mark.parametrize("cpus", [1, 2, 12])
@pytest.mark.parametrize("seconds", [(20, 1, 1), (0, 9, 1), (0, 0.01, 1), (1, 1, 1)])
def test_the_search_comes_close_to_the_best_despite_noise(monkeypatch, seconds, cpus):
    monkeypatch.undo()
    flags = False, True
    grid = [Setting(workers, 2, pin, held) for workers in range(33) for pin in flags for held in flags]
    for seed in range(10):
        measure = machine(*seconds, cpus, noise=0.03, seed=seed)
        found = searched(measure, Setting(32 if seed % 2 else 0), cpus)
        best = max(measure(setting, 0).samples_per_second for setting in grid)
        assert measure(found.best, 0).samples_per_second > 0.9 * best
        # Each takes about a second, and the search has 75.
        assert sum(map(len, found.trials.values())) < 70


def test_a_tie_goes_to_the_present_setting_or_else_the_cheapest():
    def measure(setting):
        return Throughput(
            100 + setting.num_workers + setting.preload if setting.num_workers else 50, 0.5, 0.0
        )

    assert searched(measure, Setting(2), 2).best == Setting(2)
    assert searched(measure, Setting(0), 2).best.num_workers == 1


def test_the_search_stops_when_time_is_up(monkeypatch):
    monkeypatch.setattr(autotune, "SEARCH_SECONDS", -1)
    found = searched(machine(20, 1, 1, 2), Setting(1), 2)
    assert list(found.trials) == [Setting(1)]
    assert found.best == Setting(1)
    assert found.ran_out_of_time


@pytest.mark.full
def test_a_queue_that_filled_during_the_start_does_not_count():
    settings = (
        "data.source=mine.py:sleeping",
        "model.name=mine.py:SlowToStart",
        "model.args={}",
        "training.batch_size=6",
    )
    with workload_of(config_of(*settings)) as work:
        pace = autotune.measure_speed(work, Setting(1, prefetch_factor=5), 0.05)
    # One worker, which sleeps 50 ms for each sample, can't give more than 20 a second for long.
    assert pace.samples_per_second < 40
