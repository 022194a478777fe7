"""data.batch_sampler, data.collate_args, and the names of the val split."""

from pathlib import Path

import pytest
import torch

from framework import make_loader, train
from support import HALT, PROJECT, assert_same_run, checkpoint, config_of, halted, quick_config, run
from using import command


def named(name):
    return f"{(PROJECT / 'sequences.py').as_posix()}:{name}"


JOB = (
    f"data.source={named('source')}",
    f"data.collate={named('pad')}",
    f"model.name={named('Bag')}",
    f"task.name={named('Task')}",
    "training.schedule.name=cosine",
    *(f"training.platform_settings.{name}.num_workers=0" for name in ("linux", "windows", "macos")),
)
TOKENS = "data.batch_sampler=tokens", "data.batch_sampler_args.max_tokens=24"
SAMPLERS = {name: (f"data.batch_sampler={named(name)}",) for name in ("ragged", "stock", "buckets")}
SAMPLERS["tokens"] = TOKENS


def epochs(*overrides, count=1, split="train"):
    loader = make_loader(config_of(*JOB, *overrides), split)
    return [[tokens for tokens, _ in loader] for _ in range(count)]


def indices(batches):
    return [tokens[:, 0].tolist() for tokens in batches]


def assert_close(one, other):
    assert one["steps"] == other["steps"]
    torch.testing.assert_close(checkpoint(one)["model"], checkpoint(other)["model"])


def test_validation_is_a_name_of_val():
    assert indices(epochs(split="val")[0]) == [list(range(6))]


def test_two_names_of_val_are_refused():
    with pytest.raises(ValueError, match="returned both val and validation"):
        train(config_of(*JOB), data={"train": [1], "val": [2], "validation": [3]})


def test_collate_args_are_bound_to_a_function():
    assert epochs("data.collate_args.value=-7")[0][0].min() == -7


def test_collate_args_go_to_a_class():
    config = config_of(*JOB, "data.collate=framework:PadCollate", "data.collate_args.value=-7")
    assert next(iter(make_loader(config)))["tokens"].min() == -7


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.collate_args.valeu=1"], "collate_args does not fit pad.*Did you mean"),
        (["data.batch_sampler=tokens"], "batch_sampler_args does not fit tokens.*max_tokens"),
        ([*TOKENS, "data.batch_sampler_args.max_tokens=0"], "gives max_tokens 0"),
        ([*TOKENS, "data.batch_sampler_args.key=ids"], "sample 0 has no entry 'ids'.*It has: tokens, label"),
        ([*TOKENS, "data.sampler=balanced"], "decides the order, as data.sampler does"),
        (["data.batch_sampler=torch.utils.data:RandomSampler"], "gave a int as a batch"),
        ([f"data.batch_sampler={named('given')}", "data.batch_sampler_args.batches=[[0, 40]]"], "gave 40"),
        ([f"data.batch_sampler={named('given')}", "data.batch_sampler_args.batches=[[]]"], "gave nothing"),
    ],
)
def test_bad_settings_are_refused(overrides, message):
    with pytest.raises(ValueError, match=message):
        run(*JOB, *overrides)


def test_batches_are_those_that_the_sampler_gives():
    given = f"data.batch_sampler={named('given')}", "data.batch_sampler_args.batches=[[3, 1, 4], [], [5]]"
    assert indices(epochs(*given, "training.batch_size=2")[0]) == [[3, 1, 4], [5]]


def test_tokens_keeps_the_budget_and_shuffles():
    first, second = epochs(*TOKENS, count=2)
    assert max(tokens.numel() for tokens in first) == 24
    assert sorted(index for batch in indices(first) for index in batch) == list(range(40))
    assert len(first) == len(second)
    assert sorted(map(sorted, indices(first))) != sorted(map(sorted, indices(second)))
    assert indices(epochs(*TOKENS, "seed=5")[0]) != indices(first)


def test_a_sample_over_the_budget_is_a_batch():
    (batches,) = epochs(*TOKENS, "data.batch_sampler_args.max_tokens=4")
    assert [len(tokens) for tokens in batches if tokens.shape[1] > 4] == [1] * 24


def test_tokens_takes_listed_lengths_through_a_split():
    class Listed(list):
        lengths = (12,) * 20

    data = {"train": Listed({"tokens": [1], "label": 0} for _ in range(20))}
    assert train(config_of(*JOB, *TOKENS, "data.val_fraction=0.2"), data=data)["steps"] == 2 * 8


def test_tokens_names_or_skips_a_bad_sample():
    with pytest.raises(OSError, match="Raised while loading sample 13"):
        run(*JOB, *TOKENS, "data.args.bad=13")
    summary = run(*JOB, *TOKENS, "data.args.bad=13", "data.on_error=skip")
    assert summary["skipped_samples"]["names"] == ["train sample 13"]


@pytest.mark.parametrize("name", SAMPLERS)
def test_resume_and_accumulation_change_nothing(name):
    job = *JOB, *SAMPLERS[name], "training.epochs=3"
    whole = run(*job)
    halted(f"step {whole['steps'] - 3} crash", *job, "run.checkpoint_every_steps=1")
    assert_same_run(whole, run(*job, HALT, "run.dir=out"))
    assert_close(whole, run(*job, "training.accumulation_steps=3"))


def test_replay_finds_the_batch_in_a_later_epoch():
    job = *JOB, *SAMPLERS["ragged"], "training.epochs=3"
    batches = [batch for epoch in epochs(*job, count=3) for batch in indices(epoch)]
    run(*job, "run.dir=out", "run.keep_checkpoints=1")
    for file in Path("out/checkpoints").iterdir():
        file.unlink()
    said = command("replay", "out", "--step", len(batches)).err
    assert f"samples {', '.join(map(str, batches[-1]))}." in said
    assert f"ends with step {len(batches)}." in command("replay", "out", "--step", len(batches) + 1).err


@pytest.mark.full
@pytest.mark.parametrize("name", ["ragged", "buckets"])
def test_ranks_change_nothing(name):
    assert_close(run(*JOB, *SAMPLERS[name]), run(*JOB, *SAMPLERS[name], "run.processes=2"))


@pytest.mark.full
def test_a_balanced_sampler_of_ones_own_is_not_split_twice():
    job = *JOB, f"data.sampler={named('balanced')}"
    assert_close(run(*job), run(*job, "run.processes=2"))


@pytest.mark.full
def test_batches_by_tokens_can_be_profiled():
    assert "Profiling batches by tokens" in "".join(command("profile", quick_config(), *JOB, *TOKENS)[1:])


@pytest.mark.full
def test_ranks_must_cut_the_same_batches():
    with pytest.raises(ValueError, match="batch_sampler gives the ranks different"):
        run(*JOB, f"data.batch_sampler={named('by_rank')}", "run.processes=2")
