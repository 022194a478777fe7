from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from framework import load_config, train
from framework.engine.model_state import weights_sha256
from framework.host.errors import InputError
from framework.runs.run_dir import TrainJob, lock_run_folder
from support import (
    callback,
    checkpoint,
    config_of,
    contents,
    logged,
    read_json,
    read_lines,
    run,
    write,
)


def test_what_a_run_leaves():
    summary = run("run.dir=out")
    assert summary == read_json("out/summary.json")
    assert summary["format"] == 1
    assert summary["status"] == "finished"
    assert summary["steps"] == 26
    assert {"train/loss", "val/accuracy", "test/loss", "test/accuracy"} < summary["metrics"].keys()
    assert summary["metrics"]["test/count"] == 360
    kept = sorted(path.name for path in Path("out/checkpoints").iterdir())
    assert kept == ["best.pt", "last.pt", "step-000000013.pt"]
    assert checkpoint(summary)["format"] == 1
    assert load_config("out/config.yaml").format == 1
    assert weights_sha256(checkpoint(summary)["model"]) == summary["weights_sha256"]
    lines = read_lines("out/metrics.jsonl")
    assert [(line["format"], line["step"]) for line in lines] == [(1, 10), (1, 13), (1, 20), (1, 26)]
    assert ["test/loss" in line for line in lines] == [False] * 3 + [True]
    scalars = EventAccumulator("out/tensorboard").Reload().Scalars("train/loss")
    assert [scalar.value for scalar in scalars] == pytest.approx(logged(summary, "train/loss"))


def test_the_resolved_config_repeats_the_run_and_another_seed_does_not():
    first = run("run.dir=out", "run.threads=auto", "training.optimizer.args.dampening=1e-5")
    resolved = load_config("out/config.yaml")
    assert resolved.run.threads == first["platform"]["threads"]
    second = train(resolved)
    assert second["weights_sha256"] == first["weights_sha256"]
    assert second["run_dir"] != "out"
    assert Path(second["run_dir"], "metrics.jsonl").read_bytes() == Path("out/metrics.jsonl").read_bytes()
    assert train(load_config("out/config.yaml", "seed=1"))["weights_sha256"] != first["weights_sha256"]


def test_a_run_never_overwrites_another():
    run("run.dir=out")
    before = contents("out")
    with pytest.raises(InputError, match="seed: 0 before, 1 now"):
        run("run.dir=out", "seed=1")
    assert contents("out") == before


def test_a_folder_of_other_things_is_shared_but_never_a_users_config():
    write("out/job.log", "kept")
    assert run("run.dir=out")["status"] == "finished"
    assert Path("out/job.log").read_text() == "kept"
    write("mine/config.yaml", "seed: 5")
    with pytest.raises(InputError, match="Name another folder"):
        run("run.dir=mine")
    assert Path("mine/config.yaml").read_text() == "seed: 5"


def test_runs_started_together_get_a_folder_each():
    job, together = TrainJob(config_of()), Barrier(8)

    def claim(_):
        with lock_run_folder(job) as mine:
            together.wait(60)
            return mine.folder.path

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(claim, range(8)))) == 8


def test_an_unwritable_folder_is_reported():
    write("runs")
    with pytest.raises(InputError, match="runs: can't be written"):
        run()


def test_checkpoints_by_steps():
    with pytest.raises(KeyError):
        run(
            "run.checkpoint_every_steps=4",
            "run.dir=out",
            callback("Fail", step=10),
        )
    assert checkpoint({"run_dir": "out"})["step"] == 8
