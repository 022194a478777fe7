"""Two ranks train what one process does, or refuse."""

import os

import pytest

from jobs_support import assert_close_runs, job, settings
from support import (
    ROOT,
    checkpoint,
    crosstrain,
    needs_fsdp,
    python,
    quick_config,
    read_json,
    read_lines,
    run,
    write,
)

ALIKE = {
    "BatchNorm": settings("Normed"),
    "BatchNorm, uneven": (*settings("Normed"), "training.batch_size=5"),
    "BatchNorm, accumulated": (*settings("Normed"), "training={batch_size: 10, accumulation_steps: 2}"),
    "BatchNorm, a rank with no samples": (*settings("Normed"), "training.batch_size=20"),
    "BatchNorm, a rank that counts nothing": settings("Normed", "Tokens", ignored=0.7),
    "BatchNorm, differentiated twice": (*settings("normed_mlp", "Penalty"), "data.limit=40"),
    "BatchNorm, differentiated twice beside an idle rank": settings("normed_mlp", "Penalty"),
    "NaN that is masked, in a bad step": settings(
        "Masking", "Spoiling", nan={"train": list(range(0, 43, 2))}
    ),
    "lazy layers": settings("lazy"),
    "a task's parameter": settings(task="Temperature"),
    "a cache that grows": (*settings("Cached"), "training.averaging={}"),
    "a stored cache that grows": (*settings("Cached"), "model.args.persistent=true"),
    "a shuffled stream": settings(kind="Shuffled", val="Shuffled"),
    "a weighted sampler": (*settings(), f"data.sampler={job('weighted')}"),
}


@pytest.mark.parametrize("name", ALIKE)
def test_two_ranks_end_as_one_process_does(name, on_two):
    one, two = run(*ALIKE[name]), on_two(*ALIKE[name])
    assert_close_runs(one, two, tolerance=1e-4)
    assert list(checkpoint(one)["model"]) == list(checkpoint(two)["model"])


def test_sharded_ranks_do_too(on_two):
    needs_fsdp()
    chosen = *settings("normed_mlp", "Tokens", ignored=0.7), "training.accumulation_steps=2"
    assert_close_runs(run(*chosen), on_two(*chosen, "run.strategy=fsdp"), tolerance=1e-4)


def test_batch_norm_can_keep_each_ranks_own_statistics(on_two):
    chosen = *settings("Normed"), "training.sync_batch_norm=false"
    apart = on_two(*chosen)
    assert apart["micro_batches"] == {"BatchNorm": 2}
    assert apart["metrics"]["train/loss"] != pytest.approx(run(*chosen)["metrics"]["train/loss"], abs=1e-3)


@pytest.mark.parametrize(
    ("chosen", "said"),
    [
        ((*settings(), f"data.source={job('by_rank')}"), "gives rank 1 other data than rank 0"),
        (
            (*settings(), f"data.sampler={job('distributed')}"),
            "data.sampler gives the ranks different training",
        ),
        (settings(kind="ByRank"), "data.source gives the ranks different training"),
        (settings(kind="Unseeded"), "data.source gives the ranks different training"),
        (settings(val="ByRank"), "data.source gives the ranks different val"),
        (settings("Forking"), "sync_batch_norm needs all ranks to call the same BatchNorm layers"),
    ],
)
def test_ranks_that_differ_are_refused(chosen, said, on_two):
    with pytest.raises(ValueError, match=said):
        on_two(*chosen)


@pytest.mark.windows
def test_the_order_of_a_set_is_the_same_in_each_rank_and_after_a_resume():
    env = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}
    chosen = (
        "train",
        quick_config(),
        *settings(),
        f"data.source={job('by_a_set')}",
        "data.args={}",
        "run.dir=out",
    )
    for more in ["training.epochs=1"], ["training.epochs=2", "run.processes=2"]:
        done = crosstrain(*chosen, *more, env=env)
        assert done.returncode == 0, done.stderr
    first, *others = read_lines("order-0.jsonl") + read_lines("order-1.jsonl")
    assert others == [first, first]
    assert read_json("out/summary.json")["epochs"] == 2


def test_a_script_that_runs_train_py_is_not_run_again():
    script = str(ROOT / "train.py")
    source = f"import runpy; print('top', flush=True); runpy.run_path({script!r}, run_name='__main__')"
    env = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}
    done = python(write("own.py", source), "--help", env=env)
    assert done.returncode == 0
    assert done.stdout.splitlines().count("top") == 1
