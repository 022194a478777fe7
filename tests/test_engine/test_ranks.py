"""Several real processes."""

import os
from pathlib import Path

import psutil
import pytest
import torch
import torch.nn.functional as F

from framework import make_loader
from framework.config.imports import import_callable
from framework.host.errors import InputError, RunError
from support import (
    GAN,
    NOISY,
    ROOT,
    callback,
    checkpoint,
    config_of,
    has_lines,
    logged,
    needs_torchrun,
    own,
    python,
    quick_config,
    read_json,
    read_lines,
    run,
    start,
    two_ranks,
    wait_for,
    write,
)

PLACE = "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"


def assert_alike(one, many):
    assert many["steps"] == one["steps"]
    assert many["metrics"] == pytest.approx(one["metrics"], abs=1e-4)
    assert logged(many, "train/loss") == pytest.approx(logged(one, "train/loss"), abs=1e-4)


@pytest.mark.windows
def test_two_processes_end_with_the_test_loss_of_one():
    many = run("run.processes=2", "training.accumulation_steps=2", "training.optimizer.momentum=0.9")
    assert many["platform"]["processes"] == 2
    assert_alike(run("training.optimizer.momentum=0.9"), many)


@pytest.mark.full
@pytest.mark.parametrize("processes", [2, 3])
def test_ranks_share_the_same_global_batches_and_count_each_sample_once(processes):
    # The last batch has three samples, so some ranks are idle; five validate, and one tests.
    chosen = *NOISY, f"task.name={own('Recording')}"
    one = run(*chosen)
    whole = read_lines("samples-0.jsonl")
    Path("samples-0.jsonl").unlink()
    many = run(*chosen, f"run.processes={processes}")
    steps = zip(*(read_lines(f"samples-{rank}.jsonl") for rank in range(processes)), strict=True)
    for batch, shards in zip(whole, steps, strict=True):
        joined = [sample for shard in shards for sample in shard]
        assert joined == batch if len(batch) == 8 else shards[0] == batch
    assert_alike(one, many)
    counted = [
        many["metrics"][name] for name in ("val/count", "val/seen/samples", "val/seen/sum", "test/count")
    ]
    assert counted == [5, 5, 10, 1]


@pytest.mark.full
def test_with_batch_norm_the_score_is_that_of_the_saved_checkpoint():
    chosen = *NOISY, "model.args.norm=true", f"task.name={own('WithTorchmetrics')}"
    summary = run(*chosen, "run.processes=2")
    model = import_callable("model.name", own("Net"))(norm=True).eval()
    model.load_state_dict(checkpoint(summary)["model"])
    ((inputs, labels),) = make_loader(config_of(*chosen), "val")
    assert summary["metrics"]["val/loss"] == pytest.approx(
        F.cross_entropy(model(inputs), labels).item(), abs=1e-6
    )
    assert summary["metrics"]["val/hits"] == pytest.approx(
        (model(inputs).argmax(1) == labels).float().mean().item()
    )


@pytest.mark.full
def test_a_gan_trains_alike_on_two_ranks():
    one, two = (
        run(*GAN, "task.args.kind=SGD", "training.batch_size=91", f"run.processes={n}") for n in (1, 2)
    )
    for name, weight in checkpoint(one)["model"].items():
        assert torch.allclose(checkpoint(two)["model"][name], weight, atol=1e-5)


@pytest.mark.full
def test_a_stream_trains_alike_and_any_rank_can_stop_the_run():
    def stopped_by(rank):
        stop = callback("Diary", stop_at=5, on_rank=rank)
        return run(*NOISY, f"data.source={own('stream')}", stop, f"run.processes={rank + 1}")

    many = stopped_by(1)
    assert many["steps"] == 5
    assert many["stopped_early"] == "enough"
    assert_alike(stopped_by(0), many)


@pytest.mark.full_after_first
@needs_torchrun
@pytest.mark.parametrize("launcher", ["torch.distributed.run", "torch.distributed.launch"])
def test_torchs_launchers(launcher):
    done = python("-m", launcher, *PLACE, ROOT / "train.py", quick_config())
    assert done.returncode == 0, done.stderr
    (folder,) = Path("runs").iterdir()
    many = read_json(folder / "summary.json")
    assert many["platform"]["processes"] == 2
    assert done.stdout.count("Finished") == 1
    assert_alike(run(), many)


def test_the_first_real_error_is_reported_with_its_rank():
    failing = callback("Fail", step=3, on_rank=1)
    with pytest.raises(RunError, match=r"(?s)Rank 1 failed.*own\.py.*the user's own fault"):
        run("run.processes=2", "run.dir=out", failing)
    summary = read_json("out/summary.json")
    assert summary["status"] == "failed"
    assert "own fault" in summary["error"]


@pytest.mark.full
def test_a_setting_that_a_rank_refuses_keeps_its_place_and_frees_the_folder():
    spare = *NOISY, "model.args.spare=true", "run.processes=2", "run.dir=out"
    with pytest.raises(InputError, match=r"run.find_unused_parameters must be true"):
        run(*spare)
    assert run(*spare, "run.find_unused_parameters=true")["status"] == "finished"


@pytest.mark.full
def test_a_parameter_that_one_rank_alone_skips_is_reported_not_waited_for():
    with pytest.raises(InputError, match=r"run.find_unused_parameters must be true"):
        run(*NOISY, f"model.name={own('Branch')}", "run.processes=2")


@pytest.mark.full
def test_layers_unfrozen_on_the_way_train_alike_and_an_idle_rank_fits_torchmetrics():
    # Three validation samples leave the second rank none.
    chosen = *NOISY, f"model.name={own('HalfFrozen')}", f"task.name={own('WithAuroc')}", "data.args.val=3"
    frozen, one, two = (
        run(*chosen),
        *(run(*chosen, callback("Unfreeze"), f"run.processes={n}") for n in (1, 2)),
    )
    first = [checkpoint(summary)["model"]["layers.0.weight"] for summary in (frozen, one, two)]
    assert not torch.allclose(first[0], first[1])
    assert torch.allclose(first[1], first[2], atol=1e-6)
    assert_alike(one, two)


@pytest.mark.full
def test_a_script_under_another_launcher_trains_twice_and_every_rank_hears_a_refusal():
    script = """
        from framework import load_config
        from framework import train
        for seed, folder in enumerate("aba"):
            try:
                train(load_config("quick.yaml", f"run.dir={folder}", f"seed={seed}"))
            except ValueError as error:
                print(error)
    """
    quick_config()
    output = two_ranks(write("twice.py", script))
    assert output.count("Finished") == 2
    assert output.count("other experiment settings") == 2


LAG = """
import contextlib, os, torch
from framework import PlatformAgnosticDataLoader
from framework.config.schema import RunConfig as Run
from framework.engine.distributed import join_ranks

def lag():
    global held_as_ddp_holds_it
    held_as_ddp_holds_it = torch.distributed.group.WORLD
    cores = sorted(os.sched_getaffinity(0))
    for thread in map(int, os.listdir("/proc/self/task")):
        os.sched_setaffinity(thread, {cores[int(os.environ["RANK"]) % len(cores)]})
        if thread != os.getpid():
            os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))

def run(fails):
    with contextlib.suppress(ValueError), join_ranks(Run(device="cpu")) as ranks:
        lag()
        ranks.gather(1)
        if fails:
            raise ValueError

def agree_on_a_seed():
    torch.distributed.init_process_group("gloo")
    lag()
    list(PlatformAgnosticDataLoader(range(16), 4, shuffle=True, split_by_rank=True, num_workers=0))
"""


@pytest.mark.full
@pytest.mark.skipif(not hasattr(os, "SCHED_IDLE"), reason="needs Linux's thread scheduling")
@pytest.mark.parametrize("last_call", ["run(fails=False)", "run(fails=True)", "agree_on_a_seed()"])
def test_ranks_exit_cleanly_when_gloos_threads_lag(last_call):
    assert two_ranks(write("lag.py", f"{LAG}\n{last_call}\nprint('left')")).split() == ["left", "left"]


@pytest.mark.full
@pytest.mark.parametrize("victim", ["launcher", "rank"])
def test_a_kill_leaves_no_process_behind(victim):
    job = start(
        "training.epochs=100000",
        "run.processes=2",
        "run.dir=out",
        callback("NotePid"),
    )
    try:
        wait_for(lambda: has_lines("out/metrics.jsonl"))
        ranks = [psutil.Process(*read_lines(f"pid-{rank}.jsonl")) for rank in range(2)]
        (job if victim == "launcher" else ranks[1]).kill()
        # This returns only once every process that holds the pipe has ended.
        output = job.communicate(timeout=120)[0]
    finally:
        job.kill()
    if victim == "rank":
        assert job.returncode == 1
        assert read_json("out/summary.json")["status"] == "failed"
        assert "Rank 1 " in output.splitlines()[-1]
