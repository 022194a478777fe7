"""data.stream_shards, and resuming a stream from its state."""

from pathlib import Path

import pytest
import torch

from framework import make_loader
from support import HALT, PROJECT, assert_same_run, checkpoint, config_of, halted, run, write
from using import command

FILE = (PROJECT / "streams.py").as_posix()


def workers(count):
    return [
        f"training.platform_settings.{name}.num_workers={count}" for name in ("linux", "windows", "macos")
    ]


JOB = (
    f"data.source={FILE}:source",
    f"model.name={FILE}:Net",
    "model.args={}",
    "training.batch_size=8",
    *workers(0),
)
PARTS = *JOB, "data.stream_shards=4"
LONG = *JOB, "data.args.sizes=[1200]", "data.args.log=reads.txt", "training.batch_size=50"
LONG_PARTS = *LONG, "data.args.sizes=[1200, 1100, 60]", "data.stream_shards=3", "training.batch_size=150"


def numbers(*overrides):
    return [inputs[:, 0].int().tolist() for inputs, _ in make_loader(config_of(*overrides))]


def reads():
    found = Path("reads.txt").read_text().split()
    write("reads.txt")
    return found


def assert_close(one, other):
    assert one["steps"] == other["steps"]
    torch.testing.assert_close(checkpoint(one)["model"], checkpoint(other)["model"], atol=1e-4, rtol=1e-3)


def resumed(step, *job, then=()):
    """Also returns how many samples were read up to the first step after the resume."""
    halted(f"step {step} crash", *job, "run.checkpoint_every_steps=1")
    write("reads.txt")
    halted(f"step {step + 1} crash", *job, "run.checkpoint_every_steps=1", *then)
    count = len(reads())
    return run(*job, HALT, "run.dir=out", *then), count


def test_a_batch_takes_its_share_of_each_part():
    batches = numbers(*PARTS, "data.args.log=reads.txt")
    assert batches[0] == [0, 1, 10_000, 10_001, 30_000, 30_001]
    assert [len(batch) for batch in batches] == [6] * 4 + [5, 4, 4] + [2] * 8
    assert len(set(found := reads())) == len(found) == 53


def test_a_limit_is_shared_out():
    assert numbers(*PARTS, "data.limit=4", "data.args.sizes=[5, 5, 5, 5]") == [[0, 10_000, 20_000, 30_000]]


def test_overfitting_needs_no_parts():
    job = "data.limit=8", "data.overfit=true"
    assert numbers(*PARTS, *job) == numbers(*JOB, *job)


def test_workers_and_accumulation_change_nothing():
    whole = run(*PARTS)
    assert_same_run(whole, run(*PARTS, *workers(2)))
    assert_close(whole, run(*PARTS, "training.accumulation_steps=3"))


def test_the_schedule_knows_the_length_of_sized_parts():
    job = *PARTS, "data.args.kind=Sized", "training.schedule.name=linear"
    assert (
        run(*job)["weights_sha256"]
        == run(*job, "data.args.kind=Files", "training.max_steps=30")["weights_sha256"]
    )


def test_batch_norm_survives_batches_of_one():
    assert run(*PARTS, "training.batch_size=4", "model.args.normalised=true")["steps"] == 60


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.args.kind=Plain"], "needs a stream that can split itself, and Plain can't"),
        (["training.batch_size=3"], "each part must give a sample to a batch of 3"),
        (["data.source=digits"], "is for an IterableDataset"),
        (["data.batch_sampler=tokens"], "batch_sampler can't order a stream"),
    ],
)
def test_what_cannot_be_read_in_parts_is_refused(overrides, message):
    with pytest.raises(ValueError, match=message):
        run(*PARTS, *overrides)


def test_parts_must_not_hold_held_out_samples():
    with pytest.raises(ValueError, match="would bring held-out samples into training"):
        run(*PARTS, "data.args={kind: Skipping, sizes: [60, 60, 60, 60], val: 40}")


def test_held_out_samples_that_stay_out_are_accepted():
    assert run(*PARTS, "data.args={kind: Quiet, sizes: [0, 9, 9, 9], val: 40}")["steps"] == 10


def test_an_error_names_the_part():
    with pytest.raises(OSError, match="sample 3 of part 1 of the stream"):
        run(*PARTS, "data.args.bad=10003")


def test_parts_without_a_state_resume_and_replay():
    assert_same_run(run(*PARTS), resumed(9, *PARTS)[0])
    assert "did not fail" in "".join(command("replay", "out", "--step", 30)[1:])


def test_changed_parts_are_noticed():
    halted("step 5 crash", *PARTS, "run.checkpoint_every_steps=1")
    write("shift.txt")
    with pytest.raises(ValueError, match="other samples than before"):
        run(*PARTS, HALT, "run.dir=out")


@pytest.mark.parametrize(
    ("kind", "step"), [("Seeking", 21), ("Augmented", 21), ("Counting", 21), ("Counting", 45)]
)
def test_a_stream_resumes_from_its_state(kind, step):
    job = *LONG, f"data.args.kind={kind}"
    summary, count = resumed(step, *job)
    # In the second epoch, a stream that counts its passes first reads the one before.
    assert count < 650 + 1200 * (step == 45)
    assert_same_run(run(*job), summary)


def test_parts_resume_from_their_states():
    job = *LONG_PARTS, "data.args.kind=Seeking"
    summary, count = resumed(21, *job)
    assert count < 1400
    assert_same_run(run(*job), summary)


@pytest.mark.parametrize(
    ("kind", "why"),
    [
        ("Buffered", "not restore it exactly"),
        ("Forgetful", "not restore it exactly"),
        ("Unstorable", "can't be stored"),
    ],
)
def test_an_incomplete_state_is_not_trusted(kind, why, caplog):
    job = *LONG, f"data.args.kind={kind}", "training.epochs=1"
    assert_same_run(run(*job), resumed(15, *job)[0])
    assert why in caplog.text


def test_a_state_is_not_trusted_if_the_samples_look_alike(caplog):
    job = *LONG, "data.args.kind=Wrapped", f"data.collate={FILE}:unwrap", "training.epochs=1"
    assert_same_run(run(*job), resumed(15, *job)[0])
    assert "the samples look alike" in caplog.text


@pytest.mark.full
def test_parts_can_be_profiled_and_checked():
    config = write("parts.yaml", "run: {threads: 1}")
    write("in_parts.py", Path(FILE).read_text())
    job = [one.replace(FILE, "in_parts.py") for one in PARTS]
    assert command("profile", config, *job, "training.precision=fp32").status == 0
    done = command("check", config, *job, "--as", "windows")
    assert done.status == 0, done.err


@pytest.mark.full
def test_a_state_resumes_with_other_workers():
    job = *LONG_PARTS, "data.args.kind=Seeking"
    summary, count = resumed(21, *job, *workers(3), then=workers(2))
    assert count < 1800
    assert_same_run(run(*job), summary)


@pytest.mark.full
def test_ranks_change_nothing():
    # The second of three ranks has only an empty part, and the first soon runs out.
    job = (
        *PARTS,
        "data.args.sizes=[9, 0, 30, 14]",
        "model.args.normalised=true",
        "training.accumulation_steps=2",
    )
    assert_close(run(*job), run(*job, "run.processes=3"))


@pytest.mark.full
def test_states_resume_on_other_ranks():
    job = *LONG_PARTS, "data.args.kind=Seeking", "training.epochs=1"
    run(*job, "run.dir=out", "training.max_steps=21", "run.processes=2")
    assert len(set(found := reads())) > len(found) - 100
    summary = run(*job, "run.dir=out")
    assert len(reads()) < 1400
    assert_close(run(*job), summary)


@pytest.mark.full
@pytest.mark.parametrize(
    ("change", "message"),
    [("data.stream_shards=1", "too few for 2"), ("data.args.kind=ByRank", "ranks different")],
)
def test_ranks_that_cannot_share_the_parts_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        run(*PARTS, "run.processes=2", change)
