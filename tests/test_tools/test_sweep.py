import gc
import json
import os
import shutil
import signal
import subprocess
import sys
import weakref
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest
import torch

from framework import load_config, train
from framework.cli import main
from framework.host.errors import InputError
from framework.host.processes import JOB, LEAVE, Mailbox, is_alive
from framework.runs.run_dir import unfinished_runs
from framework.tools import sweep as scheduling
from framework.tools import sweep_plan
from framework.tools.sweep import Goal, Sweep, Trial, find_goal, open_sweep, propose, slot_environments
from framework.tools.sweep_plan import Plan, Range, Space
from support import (
    NOISY,
    ON_ITS_OWN,
    ON_WINDOWS,
    QUICK,
    assert_same_run,
    config_of,
    contents,
    own,
    python,
    quick_config,
    read_json,
    read_lines,
    run,
    signal_group,
    wait_for,
    write,
)

GPUS = "CUDA_VISIBLE_DEVICES"
LR = "training.optimizer.lr"
RATES = f"{LR}=0.01,0.1"
WATCH = """
    import json, os, time
    from pathlib import Path
    import psutil

    class Watch:
        '''Notes each start. A file such as hang-002-20 has trial 2 hang after step 20, once.'''

        def on_start(self, event):
            seen = {"trial": event.run.dir.name, "step": event.step, "pid": os.getpid()}
            seen |= {name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")}
            with open(f"starts-{event.run.dir.name}.jsonl", "a") as file:
                file.write(json.dumps(seen) + "\\n")

        def on_step(self, event):
            for order in Path().glob(f"*-{event.run.dir.name}-{event.step}"):
                order.replace(order.name.partition("-")[0])
                if order.name.startswith("die"):
                    psutil.Process().kill()
                while order.name.startswith("hang"):
                    time.sleep(1)
                while order.name.startswith("meet") and len(list(Path().glob("starts-*"))) < 2:
                    time.sleep(0.05)
"""
TASK = """
    class Slips:
        higher_is_better = False
        reset = update = compute = print

    class Task:
        monitor, metrics, loss = "val/slips", {"slips": Slips()}, print
"""


@pytest.fixture
def sweep(capsys, caplog):
    """The command, in this process. It gives the exit status and all that was said."""

    def command(*arguments, config=None):
        caplog.clear()
        with pytest.raises(SystemExit) as ending:
            main(["sweep", str(config or quick_config()), *arguments])
        return ending.value.code, "".join(capsys.readouterr()) + caplog.text

    return command


def watched_config():
    write("recipes/watch.py", WATCH)
    return write("recipes/base.yaml", f"{QUICK}    callbacks: [{{name: 'watch.py:Watch'}}]")


def start_sweep(config, *arguments):
    command = [sys.executable, "-m", "framework", "sweep", str(config), *arguments]
    return subprocess.Popen(
        command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **ON_ITS_OWN
    )


def trials(folder):
    return read_json(Path(folder, "sweep.json"))["trials"]


def summary_of(folder, number):
    return read_json(Path(folder, "trials", f"{number:03}", "summary.json"))


@pytest.mark.parametrize(
    ("text", "axis"),
    [
        ("0.01, 0.1", ["0.01", "0.1"]),
        ("[32],[64, 32],[]", ["[32]", "[64, 32]", "[]"]),
        ("{a: [1, 2], b: 'x]'},null", ["{a: [1, 2], b: 'x]'}", "null"]),
        ("""'it''s, so',"a\\",b",c""", ["'it''s, so'", '"a\\",b"', "c"]),
        (r"C:\Bob's\a[1,D:\data", [r"C:\Bob's\a[1", r"D:\data"]),
        ("net.py:Small,log:setup", ["net.py:Small", "log:setup"]),
        ("log:1e-4:1e-1", Range("log", 1e-4, 0.1)),
        ("int:-2:8", Range("int", -2, 8)),
        *((plain, None) for plain in ["[64,32]", "'a,b'", r"C:\data", "int:build", "'log:1:2'", "16:9", ""]),
    ],
)
def test_choices_and_ranges_are_told_from_plain_overrides(text, axis):
    assert Space(["seed=0,1", f"key={text}"]).axes.get("key") == axis


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("seed=1", "No setting has several values"),
        ("seed=0, 1", "seed=0,: has an empty choice"),
        ("seed=0,1 seed=2", "given twice"),
        (f"{LR}=0.1,0.10", "0.1 and 0.10 give the same settings"),
        (f"{RATES} training.optimizer={{lr:\t1}}", "give the same settings"),
        ("training.optimiser.lr=1,2", "Did you mean training.optimizer"),
        ("seed=0,1 training.epochs=1,0", "argument training.epochs=0: training.epochs must be"),
        ("training.schedule.warmup_steps=null,1 training.schedule.warmup_epochs=null,1", "are both set"),
        ("training.optimizer.name=sgd,adamx", "argument training.optimizer.name=adamx: "),
        ("training.optimizer.name=sgd,adamw training.optimizer.momentum=0.9", "does not fit AdamW"),
        (f"{LR}=log:1e-4:1e-1", "Add --trials"),
        (f"{LR}=log:0:1 --trials 2", "can't reach 0"),
        (f"{LR}=float:1:1 --trials 2", "from a lower number"),
        (f"{LR}=uniform:0:1 --trials 2", "Write log:LOW:HIGH"),
        ("training.optimizer.momentum=float:0:1 --trials 2", "below 1, not 1.0. Give the range ends"),
        ("training.epochs=log:1:8 --trials 2", "Write int:LOW:HIGH"),
        (f"{RATES} --trials 0", "from 1 to 1000"),
        (f"{RATES} seed={','.join(map(str, range(501)))}", "The grid has 1,002 points"),
        (f"{RATES} run.dir=a", "with --dir"),
        (f"{RATES} --dir .", "Name a new folder"),
        (f"{RATES} training.monitor=test/loss", "the test set is scored only at the end"),
        (f"{RATES} training.monitor=train/loss", "validation data only"),
        (f"{RATES} training.monitor=val/acuracy", "Did you mean val/accuracy"),
        ("training.monitor=val/loss,val/accuracy", "changes the metric"),
        ("data={val_fraction:\t0.1},{val_fraction:\t0.2}", "changes the validation set"),
        ("data.limit=50,100", "changes the validation set"),
        (f"{RATES} data.limit=50 data.overfit=true", "validates on training samples"),
        (f"{RATES} data.val_fraction=0", "Set data.val_fraction=0.1"),
        ("data.source=digits,POINTS", "no validation set"),
    ],
    ids=lambda text: text[:60],
)
def test_a_mistake_is_refused_before_anything_trains(sweep, arguments, words):
    status, output = sweep(
        *(word.replace("POINTS", own("points")).expandtabs() for word in arguments.split(" "))
    )
    assert status == 2, output
    assert words in output, output
    assert not Path("runs").exists()


def test_a_mistake_in_the_plan_does_not_wait_for_torch():
    done = python("-X", "importtime", "-m", "framework", "sweep", quick_config(), "seed=0,x")
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 2
    assert "framework.tools.sweep_plan" in imported
    assert "torch" not in imported


def test_a_search_says_how_to_get_optuna_and_a_grid_needs_none(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(InputError, match="pip install optuna"):
        Plan(str(quick_config()), [RATES], 2)
    assert Plan(str(quick_config()), [RATES], None).total == 2


@pytest.mark.parametrize(
    ("overrides", "goal"),
    [
        ([], ("val/accuracy", "max")),
        (["training.monitor=val/loss"], ("val/loss", "min")),
        (["training.monitor=val/loss", "training.monitor_mode=max"], ("val/loss", "max")),
        ([*NOISY, "task.name=task.py:Task"], ("val/slips", "min")),
    ],
)
def test_the_goal_is_the_monitored_metric(overrides, goal):
    write("task.py", TASK)
    assert find_goal(Plan(str(quick_config()), [RATES, *overrides], None))[0] == goal


@pytest.mark.parametrize(
    ("argument", "count"),
    [("task.name=classification,task.py:Task", 1), ("task.args.label_smoothing=0,0.1", 0)],
)
def test_a_loss_that_may_change_its_meaning_gets_a_caution(argument, count):
    write("task.py", TASK)
    assert len(Plan(str(quick_config()), [argument], None).warnings("val/loss")) == count


def test_editing_the_file_does_not_change_a_sweep_that_is_running():
    plan = Plan(str(quick_config()), [RATES], None)
    write("quick.yaml", "seed: 7")
    assert plan.config({LR: "0.1"}) == config_of(f"{LR}=0.1")


def test_a_grid_keeps_the_best_and_goes_on_past_a_failure(sweep):
    grid = f"{LR}=1e30,0.01,0.3", "training.monitor=val/loss", "run.max_skipped_steps=0"
    status, output = sweep(*grid, "--dir", "runs/grid")
    assert status == 0, output
    failed, slow, best = trials("runs/grid")
    assert failed["status"] == "failed"
    assert failed["score"] is None
    assert "not finite" in failed["error"]
    assert best["score"] == summary_of("runs/grid", 3)["metrics"]["val/loss"] < slow["score"]
    table = output[output.index("rank") :].splitlines()[1:4]
    assert [row.split()[1::2] for row in table] == [["3", "0.3"], ["2", "0.01"], ["1", "1e30"]]
    assert "epoch 2/2" in Path("runs/grid/trials/003/output.log").read_text("utf-8")
    report = Path("runs/grid/report.html").read_text("utf-8")
    assert "val/loss" in report
    assert "test/" not in output + report + Path("runs/grid/sweep.json").read_text("utf-8")
    assert not list(unfinished_runs())
    # Trial 3 had the process of trial 2.
    assert_same_run(summary_of("runs/grid", 3), run(f"{LR}=0.3", *grid[1:]))
    assert_same_run(summary_of("runs/grid", 3), train(load_config("runs/grid/best.yaml")))

    before = contents("runs/grid")
    for other, words in [("seed=1", "seed: 0 before, 1 now"), ("seed=0,1", "seed: not varied before")]:
        status, output = sweep(*grid, other, "--dir", "runs/grid")
        assert status == 2, output
        assert words in output, output
        assert contents("runs/grid") == before, output


def test_a_trial_leaves_its_memory_to_the_next(monkeypatch, request):
    models, mailbox = [], Mailbox(Path())

    def one_run(*_):
        model = torch.nn.Linear(1, 1)
        model.cycle = [model]
        models.append(weakref.ref(model))
        mailbox.order(LEAVE)

    monkeypatch.setattr(sweep_plan, "_train", one_run)
    monkeypatch.setattr(sweep_plan, "lasting_imports", nullcontext)
    mailbox.order(f"{JOB}.1")
    gc.disable()
    request.addfinalizer(gc.enable)
    sweep_plan._serve(mailbox)
    assert [model() for model in models] == [None]


@pytest.mark.full
def test_a_killed_sweep_resumes_without_repeating_a_finished_trial(sweep, monkeypatch):
    monkeypatch.setattr(scheduling, "SECONDS_FOR_LOCK", 0.1)
    config = watched_config()
    write("hang-002-15")
    job = start_sweep(config, RATES, "run.checkpoint_every_steps=2")
    try:
        wait_for(lambda: Path("hang").exists() or job.poll() is not None, 400)
        assert job.poll() is None, job.stdout.read()
        family = psutil.Process(job.pid).children(recursive=True)
        assert read_lines("starts-002.jsonl")[0]["pid"] in [one.pid for one in family]
        status, output = sweep(RATES, config=config)
        assert status == 2, output
        assert "another sweep is running there" in output, output
    finally:
        job.kill()
        job.communicate()
    wait_for(lambda: not any(map(is_alive, family)), 60)
    (folder,) = Path("runs").iterdir()
    first = contents(folder / "trials" / "001")
    # As if the kill had come between the end of a run and the sweep's note of it.
    stored = Sweep.read(folder)
    stored.trials[0] = Trial(1, stored.trials[0].values)
    stored.save()

    write("die-002-21")
    status, output = sweep(RATES, "run.checkpoint_every_steps=2", config=config)
    assert status == 0, output
    assert "was cut short" in output, output
    assert len(read_lines("starts-001.jsonl")) == 1
    assert contents(folder / "trials" / "001") == first
    steps = [start["step"] for start in read_lines("starts-002.jsonl")]
    assert len(steps) == 3, steps
    assert steps[0] == 0, steps
    assert 10 < steps[1] < 15 < steps[2] < 21, steps
    assert [trial["status"] for trial in trials(folder)] == ["finished"] * 2
    # best.yaml is trial 2's, and still finds the callback beside the base config.
    assert_same_run(summary_of(folder, 2), train(load_config(folder / "best.yaml")))

    shutil.rmtree(folder / "trials" / "002")
    status, output = sweep(RATES, config=config)
    assert status == 0, output
    assert "nothing is trained" in output, output
    assert len(read_lines("starts-002.jsonl")) == 3, output
    assert load_config(folder / "best.yaml").training.optimizer.lr == 0.1


@pytest.mark.full
@pytest.mark.windows
def test_a_signal_saves_the_trial_and_stops_the_sweep():
    number = signal.SIGINT if ON_WINDOWS else signal.SIGTERM
    job = start_sweep(quick_config(), "seed=0,1", "training.epochs=100000", "--dir", "out")
    try:
        wait_for(lambda: Path("out/trials/001/checkpoints/last.pt").exists() or job.poll() is not None, 400)
        signal_group(job, number)
        output = job.communicate(timeout=180)[0]
    finally:
        job.kill()
    assert job.returncode == 128 + number, output
    assert "run this again" in output, output
    assert "seed varies" in output, output
    assert summary_of("out", 1)["status"] == "interrupted"
    assert [trial["status"] for trial in trials("out")] == ["started"]


@pytest.mark.full
def test_a_sweep_with_no_score_says_why_and_tries_again(sweep, monkeypatch):
    monkeypatch.setattr(scheduling, "_MAX_RESTARTS", 0)
    config, arguments = watched_config(), (RATES, "--trials", "1", "--dir", "out")
    write("die-001-3")
    status, output = sweep(*arguments, config=config)
    assert status == 1, output
    assert "No trial gave a score. Trial 1: Its process" in output, output
    assert not Path("out/best.yaml").exists()
    assert sweep(*arguments, config=config)[0] == 0
    assert trials("out")[0]["status"] == "finished"


def test_a_trial_is_ranked_by_the_weights_that_it_ends_with(sweep):
    """The runs are made here, and the sweep finds them finished."""
    losses = {1: (0.1, 0.9), 2: (0.2, None), 3: (0.5, 0.5)}
    arguments = ["seed=1,2,3", "training.monitor=val/loss"]
    plan = Plan(str(quick_config()), arguments, None)
    with open_sweep(Sweep.of(plan, *find_goal(plan)), plan, "out"):
        for seed, (best, last) in losses.items():
            summary = run(f"seed={seed}", arguments[1], f"run.dir=out/trials/00{seed}")
            summary["monitor"]["best"] = best
            summary["metrics"] |= {"val/loss": last, "test/loss": best}
            write(f"out/trials/00{seed}/summary.json", json.dumps(summary))
    assert sweep(*arguments, "--dir", "out")[0] == 0
    assert [trial["status"] for trial in trials("out")] == ["finished", "diverged", "finished"]
    assert load_config("out/best.yaml").seed == 3


@pytest.mark.parametrize(
    ("text", "words"), [('{"format": 3}', "Upgrade Crosstrain"), ('{"format": 1, "tri', "can't be read")]
)
def test_a_record_that_cannot_be_read_is_left_alone(sweep, text, words):
    file = write("out/sweep.json", text)
    status, output = sweep(RATES, "--dir", "out")
    assert status == 2
    assert words in output
    assert file.read_text() == text


def test_a_search_that_is_cut_short_and_extended_proposes_the_same_trials(sweep):
    space = f"{LR}=log:1e-4:1", "model.args.hidden=[8],[16, 8]", "training.max_steps=int:1:3"
    # Optuna's first ten are random, and only the later ones depend on the scores.
    assert sweep(*space, "--trials", "13", "--dir", "whole")[0] == 0
    shutil.copytree("whole", "cut", ignore=shutil.ignore_patterns("011", "012", "013"))
    stored = Sweep.read(Path("cut"))
    stored.trials[10:] = [Trial(11, stored.trials[10].values)]
    stored.save()
    assert sweep(*space, "--trials", "14", "--dir", "cut")[0] == 0
    assert trials("cut")[:13] == trials("whole")
    assert len(trials("cut")) == 14


def searched(argument, count, mode, score):
    space, sweep = Space([argument]), Sweep("search", {}, Goal("val/x", mode), {"seed": 0}, {}, {})
    for number in range(1, count + 1):
        point = propose(space, sweep)
        sweep.trials.append(Trial(number, point, *score(float(point["x"]))))
    return [float(trial.values["x"]) for trial in sweep.trials]


def test_a_search_follows_the_goal_and_avoids_failures():
    lower, higher = (searched("x=float:0:1", 25, mode, lambda x: ("finished", x)) for mode in ("min", "max"))
    assert sum(lower[10:]) / 15 < 0.35 < 0.65 < sum(higher[10:]) / 15
    walled = searched("x=float:0:1", 25, "max", lambda x: ("finished", x) if x < 0.5 else ("failed",))
    assert sum(x < 0.5 for x in walled[10:]) > 9


@pytest.mark.parametrize("outcome", [("finished", 1.0), ("started",)])
def test_a_search_never_repeats_a_point(outcome):
    assert sorted(searched("x=int:1:14", 14, "min", lambda _: outcome)) == list(range(1, 15))
    assert Plan(str(quick_config()), [RATES, "seed=int:0:2"], 50).total == 6


def pretend_gpus(patch, count, visible=None):
    """In this process alone, so that trials train on the CPU."""
    patch.setattr(scheduling, "choose_device", lambda run, _: "cpu" if run.device == "cpu" else "cuda")
    patch.setattr(torch.cuda, "device_count", lambda: count)
    patch.setattr(scheduling, "usable_cpus", lambda: 8)
    patch.setattr(scheduling, "choose_threads", lambda _: 8)
    patch.delenv(GPUS, raising=False)
    if visible:
        patch.setenv(GPUS, visible)


@pytest.mark.parametrize(
    ("override", "parallel", "gpus", "threads"),
    [
        ("run.device=auto", None, ["0", "1", "2", "3"], "2"),
        ("run.device=auto", 1, ["0"], None),
        ("run.device=auto", 9, ["0", "1", "2", "3", "0"], "1"),
        ("run={device: auto, processes: 2}", None, ["0,1", "2,3"], "2"),
        ("run.device=cpu", None, [None], None),
        ("run.device=cpu", 2, [None, None], "4"),
    ],
)
def test_slots_share_out_gpus_and_cores(monkeypatch, override, parallel, gpus, threads):
    pretend_gpus(monkeypatch, 4)
    found = slot_environments([config_of(override)], parallel, 5)
    assert [(one.get(GPUS), one.get("OMP_NUM_THREADS")) for one in found] == [(g, threads) for g in gpus]


@pytest.mark.full
def test_trials_run_side_by_side_on_the_visible_gpus(sweep, monkeypatch):
    pretend_gpus(monkeypatch, 2, visible="96, 97")
    # Trial 1 waits until trial 2 has started.
    write("meet-001-1")
    status, output = sweep(RATES, "run.device=auto", config=watched_config())
    assert status == 0, output
    assert "on GPU 97" in output, output
    assert os.environ[GPUS] == "96, 97", output
    seen = [read_lines(f"starts-00{number}.jsonl")[0] for number in (1, 2)]
    assert [(one[GPUS], one["OMP_NUM_THREADS"]) for one in seen] == [("96", "4"), ("97", "4")]
