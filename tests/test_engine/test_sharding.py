"""FSDP2, on the CPU and gloo."""

import pytest
import torch
from torch import nn

from framework.engine.distributed import Fsdp, Ranks
from framework.engine.model_state import weights_sha256
from framework.host.errors import InputError
from support import (
    HALT,
    NOISY,
    assert_same_run,
    checkpoint,
    halted,
    lasting,
    logged,
    needs_fsdp,
    own,
    read_lines,
    run,
)

BLOCKS = *NOISY, f"model.name={lasting('Blocks')}"
FSDP = "run.strategy=fsdp", "run.processes=2"


@pytest.fixture(autouse=True)
def _skip_on_old_torch():
    needs_fsdp()


def test_each_rank_holds_a_slice_and_the_run_ends_as_with_one_process():
    # Shards are uneven, some ranks are idle at times, and the task calls a part of the model.
    chosen = (
        *BLOCKS,
        f"task.name={own('Recording')}",
        f"callbacks=[{{name: '{lasting('NoteShare')}'}}]",
        "training.optimizer={lr: 0.05, momentum: 0.9, weight_decay: 0.01}",
        "training.clip_grad_norm=0.5",
        "training.averaging={decay: 0.5}",
        "training.early_stopping={}",
    )
    one = run(*chosen)
    many = run(*chosen, *FSDP, "run.processes=3", "training.accumulation_steps=2")
    assert many["metrics"] == pytest.approx(one["metrics"], abs=1e-4)
    assert logged(many, "train/loss") == pytest.approx(logged(one, "train/loss"), abs=1e-4)
    held = [read_lines(f"held-{rank}.jsonl")[-1] for rank in range(3)]
    assert sum(held) == one["parameters"]
    assert max(held) < 0.34 * sum(held)
    ours, theirs = checkpoint(many, "best"), checkpoint(one, "best")
    assert weights_sha256(ours["model"]) == many["weights_sha256"]
    for part in lambda state: state["model"], lambda state: state["optimizers"]["sgd"]["state"]:
        torch.testing.assert_close(part(ours), part(theirs), atol=1e-4, rtol=0)


@pytest.mark.full
def test_a_sharded_run_resumes_bit_for_bit_with_muon_a_scaler_and_dropout():
    recipe = (
        "training.optimizer.name=muon",
        "training.optimizer.args.fixed_norm=true",
        "training.averaging={}",
    )
    chosen = *BLOCKS, *FSDP, *recipe, "model.args.dropout=0.2", "training.precision=fp16"
    halted("step 8 SIGTERM", *chosen)
    assert_same_run(run(HALT, *chosen, "run.dir=out"), run(HALT, *chosen))


@pytest.mark.full
def test_muon_moves_sharded_filters_as_it_moves_whole_ones():
    chosen = (
        "model={name: mlp, args: {hidden: [40, 41]}}",
        "training.optimizer.name=muon",
        "training.max_steps=3",
    )
    one, two = checkpoint(run(*chosen)), checkpoint(run(*chosen, *FSDP))
    torch.testing.assert_close(two["model"], one["model"], atol=1e-4, rtol=0)


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.scale = nn.Parameter(torch.ones(()))


@pytest.mark.parametrize(
    ("model", "reason"), [(Scaled, "scale is a scalar"), (lambda: nn.LazyLinear(2), "not known")]
)
def test_a_model_that_cannot_be_sharded_is_refused(model, reason):
    with pytest.raises(InputError, match=f"can't be fsdp: .*{reason}"):
        Fsdp(None, Ranks(torch.device("cpu"))).shard(model())


@pytest.mark.full
def test_sparse_gradients_train_under_ddp_and_are_refused_under_fsdp():
    data = f"data={{source: '{own('sentences')}', collate: '{own('pad')}'}}"
    chosen = (
        data,
        f"model.name={lasting('sparse_bag')}",
        f"task.name={own('TextTask')}",
        "training.batch_size=10",
    )
    losses = logged(run(*chosen, "run.processes=2"), "train/loss")
    assert losses[-1] < losses[0]
    with pytest.raises(InputError, match="has sparse gradients"):
        Fsdp(None, Ranks(torch.device("cpu"))).shard(nn.Embedding(3, 2, sparse=True))
