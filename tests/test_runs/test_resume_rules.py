"""Which run is resumed, and what may have changed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from framework import load_config, train
from framework.config.edit import diff_settings, settings_of
from framework.host.errors import InputError
from framework.host.files import try_lock
from framework.runs import resume, run_dir
from support import (
    HALT,
    NOISY,
    assert_same_run,
    callback,
    checkpoint,
    config_of,
    contents,
    crosstrain,
    halt,
    halted,
    has_lines,
    lasting,
    logged,
    own,
    quick_config,
    read_json,
    read_lines,
    run,
    start,
    wait_for,
    write,
)

OUT = HALT, "run.dir=out"
FROM_FILE = f"data.source={lasting('from_file')}", f"model.name={own('Net')}", "training.batch_size=8"
MODEL = "from torch import nn\ndef net(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))\n"


def write_table(folder="data", first_label=0):
    table = np.random.default_rng(0).random((40, 5), np.float32).round(1)
    table[0, 4] = first_label
    Path(folder).mkdir(exist_ok=True)
    np.save(Path(folder, "table.npy"), table)


def stopped_in_runs(*overrides, **options):
    before = set(Path("runs").glob("*"))
    halt("step 5 SIGTERM")
    with pytest.raises(KeyboardInterrupt):
        run(HALT, *overrides, **options)
    (folder,) = set(Path("runs").glob("*")) - before
    return folder.as_posix()


@pytest.mark.parametrize(
    ("override", "difference"),
    [
        ("training.optimizer.lr=0.5", "training.optimizer.lr: null before, 0.5 now"),
        ("training.epochs=3", "training.epochs: 2 before, 3 now"),
        ("training.precision=bf16", 'training.precision: "fp32" before, "bf16" now'),
        ("model.args.num_classes=11", "model.args.num_classes: not set before, 11 now"),
        ("training.averaging={}", "training.averaging: null before, {"),
        ("callbacks=[]", "callbacks: [{"),
    ],
)
def test_other_experiment_settings_are_refused_with_the_difference(override, difference):
    halted("step 5 SIGTERM")
    before = contents("out")
    with pytest.raises(InputError, match="--allow-changes") as refusal:
        run(*OUT, override)
    assert difference in str(refusal.value)
    assert contents("out") == before


def test_a_setting_that_is_newer_than_the_run_had_its_default():
    old, now = settings_of(config_of()), settings_of(config_of("data.augment.padding=zeros"))
    del old["data"]["augment"], old["model"]["weights"], old["training"]["schedule"]["gamma"]
    assert [str(change) for change in diff_settings(old, now)] == [
        'data.augment.padding: "reflect" before, "zeros" now'
    ]


def test_a_second_file_of_one_name_is_a_change_but_a_moved_one_is_not():
    first, second = (settings_of(config_of(f"model.name={write(f'{n}/m.py', MODEL)}:net")) for n in "ab")
    assert [change.key for change in diff_settings(first, second)] == ["model.name"]
    shutil.rmtree("a")
    assert not diff_settings(first, second)


def test_changed_data_is_refused_and_moved_data_is_not():
    write_table()
    unbroken = run(HALT, *FROM_FILE)
    halted("step 3 SIGTERM", *FROM_FILE)
    before = contents("out")
    write_table(first_label=2)
    with pytest.raises(InputError, match=r"(?s)other data.*train: the content.*--allow-changes"):
        run(*OUT, *FROM_FILE)
    assert contents("out") == before
    shutil.copytree("out", "other")
    assert run(HALT, *FROM_FILE, "run.dir=other", allow_changes=True)["metrics"] != unbroken["metrics"]
    write_table("elsewhere")
    assert_same_run(run(*OUT, *FROM_FILE, "data.root=elsewhere"), unbroken)


def test_an_allowed_rate_takes_effect_even_after_a_crash_before_its_first_checkpoint():
    halted("step 5 SIGTERM", "training.optimizer.momentum=0.9")
    changed = "training.optimizer={lr: 0.02, momentum: 0.5}"
    halt("step 7 crash")
    with pytest.raises(KeyError):
        run(*OUT, changed, allow_changes=True)
    summary = run(*OUT, changed)
    assert set(logged(summary, "train/lr")) == {0.02}
    assert checkpoint(summary)["optimizers"]["sgd"]["param_groups"][0]["momentum"] == 0.5
    assert load_config("out/config.yaml").training.optimizer.lr == 0.02
    assert "training.optimizer.lr: null before, 0.02 now" in read_json("out/run.json")["starts"][1]["changes"]


def test_with_another_batch_size_the_epoch_goes_on_and_the_schedule_ends_with_the_run():
    chosen = *NOISY, f"task.name={own('Recording')}", "training.schedule.name=linear", "run.log_every_steps=1"
    halted("step 2 SIGTERM", *chosen)
    summary = run(*OUT, *chosen, "training.batch_size=20", allow_changes=True)
    batches = [[round(sample[0] * 64) for sample in batch] for batch in read_lines("samples-0.jsonl")]
    assert list(map(len, batches)) == [8, 8, 20, 7, 20, 20, 3]
    assert sorted(index for batch in batches[:4] for index in batch) == list(range(43))
    assert logged(summary, "train/lr")[-1] == pytest.approx(0.1 / 7)


def test_another_optimiser_or_callback_starts_afresh(caplog):
    halted("step 5 SIGTERM")
    summary = run("run.dir=out", "training.optimizer.name=adam", callback("Diary"), allow_changes=True)
    assert checkpoint(summary)["optimizers"]["adam"]["state"][0]["step"] == 21
    assert "starts with no state" in caplog.text


def test_weights_that_do_not_fit_leave_the_folder_alone():
    halted("step 5 SIGTERM")
    before = contents("out")
    with pytest.raises(InputError, match=r"(?s)don't fit the model.*size mismatch"):
        run(*OUT, "model.args.hidden=[33]", allow_changes=True)
    assert contents("out") == before


def test_naming_a_finished_run_changes_nothing():
    summary, before = run("run.dir=out"), contents("out")
    times = [path.stat().st_mtime_ns for path in before]
    done = crosstrain("train", "quick.yaml", "run.dir=out", "run.processes=2")
    assert done.returncode == 0, done.stderr
    assert "already finished" in done.stdout, done.stderr
    assert run("run.dir=out") == run("run.dir=out", "seed=4", allow_changes=True) == summary
    with pytest.raises(InputError, match="epochs: 2 before, 1 now"):
        run("run.dir=out", "training.epochs=1")
    assert contents("out") == before
    assert [path.stat().st_mtime_ns for path in before] == times


def test_a_finished_run_can_be_given_more_epochs_or_steps():
    chosen = *NOISY, "model.args.dropout=0.5", "training.optimizer.momentum=0.9"
    longer = run(HALT, *chosen, "training.epochs=4")
    run(*OUT, *chosen)
    halted("step 14 crash", *chosen, "training.epochs=4")
    assert_same_run(run(*OUT, *chosen, "training.epochs=4"), longer)
    for steps in 4, 6, 24:
        cut = run(*chosen, "run.dir=cut", "training.epochs=null", f"training.max_steps={steps}")
    assert cut["weights_sha256"] == longer["weights_sha256"]
    assert cut["metrics"] == longer["metrics"]


def test_a_run_that_stopped_early_goes_on_with_more_patience():
    chosen = "run.dir=out", "training.epochs=4", "training.monitor_mode=min"
    assert run(*chosen, "training.early_stopping.patience=1")["epochs"] == 2
    summary = run(*chosen, "training.early_stopping.patience=9", allow_changes=True)
    assert summary["epochs"] == 4
    assert summary["stopped_early"] is None


def test_resume_takes_the_latest_unfinished_run_and_prefers_one_that_fits():
    with pytest.raises(InputError, match="no unfinished run"):
        run(resume=True)
    first, second, third = (stopped_in_runs(f"seed={seed}", "run.threads=auto") for seed in (1, 2, 3))
    run("seed=4")
    with pytest.raises(InputError, match="seed: 3 before, 5 now"):
        run(HALT, "seed=5", resume=True)
    assert run(HALT, "seed=1", resume=True)["run_dir"] == first
    # With no config named, the run's own is used; and one that is being trained is passed over.
    with try_lock(Path(third, ".lock"), 0):
        done = crosstrain("train", "--resume", "run.keep_checkpoints=1")
    assert done.returncode == 0, done.stderr
    assert "Resuming after step 5" in done.stdout, done.stderr
    assert [read_json(f"{folder}/summary.json")["status"] for folder in (second, third)] == [
        "finished",
        "interrupted",
    ]
    assert read_json(f"{second}/run.json")["auto"] == ["run.threads"]


def test_auto_resume_continues_the_same_experiment_and_otherwise_starts_another(caplog):
    write_table()
    stopped = stopped_in_runs(*FROM_FILE, resume="auto")
    assert run(HALT, *FROM_FILE, "seed=1", resume="auto")["run_dir"] != stopped
    assert (
        f"Starting a new run: the unfinished {Path(stopped)} has other settings (seed: 0 before"
        in caplog.text
    )
    write_table(first_label=2)
    assert stopped_in_runs(*FROM_FILE, resume="auto") != stopped
    assert "holds a run with other data" in caplog.text
    write_table()
    assert run(HALT, *FROM_FILE, resume="auto")["run_dir"] == stopped


def test_two_jobs_cannot_train_in_one_folder(monkeypatch):
    monkeypatch.setattr(run_dir, "SECONDS_FOR_LOCK", 0.1)
    chosen = "run.dir=out", callback("Stall")
    first = start(*chosen)
    try:
        wait_for(lambda: has_lines("stalled-0.jsonl"))
        before = contents("out")
        with pytest.raises(InputError, match="another job is training there"):
            run(*chosen)
        assert contents("out") == before
    finally:
        first.kill()
        first.communicate()
    # A killed job leaves no stale lock.
    assert run("run.dir=out", allow_changes=True)["status"] == "finished"


def test_auto_threads_and_precision_are_kept_where_the_machine_can(monkeypatch, caplog):
    def on_machine(threads, has_bf16, order, *overrides):
        monkeypatch.setattr(resume, "choose_threads", lambda _: threads)
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
        halted(order, "run.threads=auto", "training.precision=auto", *overrides)
        platform = read_json("out/summary.json")["platform"]
        return platform["threads"], platform["precision"]

    assert on_machine(2, True, "step 1 SIGTERM") == (2, "bf16")
    assert on_machine(1, False, "step 2 SIGTERM") == (1, "fp32")
    assert "run.threads was 2 and is 1" in caplog.text
    assert "was bf16, which is not native here" in caplog.text
    assert on_machine(2, True, "step 3 SIGTERM") == (1, "fp32")


def test_training_from_a_runs_config_lists_what_differs_now(caplog):
    source = write("my_model.py", MODEL)
    run("model.name=my_model.py:net", "run.dir=out")
    assert Path("out/source/my_model.py").read_text() == MODEL
    train(load_config("out/config.yaml"))
    assert "This run repeats out, with the same data, source and packages" in caplog.text
    record = read_json("out/run.json")
    record["starts"][0]["environment"]["packages"]["torch"] = "2.5.0"
    write("out/run.json", json.dumps(record))
    source.write_text(MODEL + "# edited\n")
    train(load_config("out/config.yaml", "seed=2"))
    for line in "my_model.py has changed", "torch: 2.5.0 before", "seed: 0 before, 2 now":
        assert line in caplog.text


def test_a_resume_keeps_each_version_of_the_source(caplog):
    source = write("my_model.py", MODEL)
    halted("step 5 SIGTERM", "model.name=my_model.py:net")
    source.write_text(MODEL + "# edited\n")
    run(*OUT, "model.name=my_model.py:net")
    assert "my_model.py has changed" in caplog.text
    assert [Path("out", name, "my_model.py").read_text() for name in ("source", "source-2")] == [
        MODEL,
        source.read_text(),
    ]


@pytest.mark.parametrize(
    ("text", "hint"), [("{", "Restore it"), ("[]", "Restore it"), ('{"format": 2}', "Upgrade")]
)
def test_a_record_that_cannot_be_read_is_named(text, hint):
    halted("step 5 SIGTERM")
    write("out/run.json", text)
    before = contents("out")
    with pytest.raises(InputError, match=rf"run\.json: .*{hint}"):
        run(*OUT)
    assert contents("out") == before


def test_the_flags_reach_the_run(monkeypatch):
    folder = stopped_in_runs()
    monkeypatch.setenv("CROSSTRAIN_AUTO_RESUME", "true")
    halt("step 8 SIGTERM")
    assert crosstrain("train", quick_config(), HALT).returncode == 143
    done = crosstrain("train", "quick.yaml", "--allow-changes", f"run.dir={folder}")
    assert done.returncode == 0, done.stderr
    assert "Resuming after step 8" in done.stdout, done.stderr


def test_more_epochs_go_on_with_the_average():
    averaged = "run.dir=out", "training.averaging={name: uniform, start: 0.75}"
    run(*averaged)
    losses = logged(run(*averaged, "training.epochs=5"), "val/loss")
    assert losses == sorted(set(losses), reverse=True)


def test_an_unrelated_change_leaves_a_callbacks_rate_alone():
    thaw = f"callbacks=[{{name: '{lasting('Halt')}'}}, {{name: '{lasting('Thaw')}'}}]"
    chosen = *NOISY, thaw, "model.args.norm=true", f"training.optimizer.name={lasting('head_alone')}"
    halted("step 10 SIGTERM", *chosen)
    summary = run(*OUT, *chosen, "task.args.label_smoothing=0.1", allow_changes=True)
    assert logged(summary, "train/lr") == [0.005, 0.005, 0.0025]


def test_early_stopping_that_is_turned_on_later_restores_the_earlier_best():
    halted("step 20 SIGTERM", "training.monitor_mode=min")
    chosen = "training.monitor_mode=min", "training.early_stopping={}"
    assert_same_run(run(*OUT, *chosen, allow_changes=True), run(HALT, *chosen))


@pytest.mark.parametrize("end", ["training.max_steps=15", "training.early_stopping.patience=1"])
def test_more_epochs_change_nothing_where_something_else_ended_the_run(end):
    chosen = "run.dir=out", "training.monitor_mode=min", end
    summary, before = run(*chosen, "training.epochs=3"), contents("out")
    assert run(*chosen, "training.epochs=9") == summary
    assert contents("out") == before


def test_another_runs_best_is_not_the_same_file_moved():
    first, second = (settings_of(config_of(f"model.weights={name}/checkpoints/best.pt")) for name in "ab")
    assert diff_settings(first, second)
    assert not diff_settings(first, settings_of(config_of("model.weights=/moved/a/checkpoints/best.pt")))


def test_a_mistyped_folder_does_not_start_the_default_run():
    done = crosstrain("train", "--resume", "run.dir=typo")
    assert done.returncode == 2
    assert "holds no run to resume" in done.stderr
    assert not Path("typo").exists()


@pytest.mark.parametrize(("name", "option"), [("adam", "args.amsgrad=true"), ("rmsprop", "momentum=0.5")])
def test_an_option_that_needs_more_state_can_be_turned_on(name, option, caplog):
    halted("step 5 SIGTERM", f"training.optimizer.name={name}")
    summary = run(*OUT, f"training.optimizer.name={name}", f"training.optimizer.{option}", allow_changes=True)
    assert summary["status"] == "finished"
    assert "turned on, the optimiser starts with no state" in caplog.text
