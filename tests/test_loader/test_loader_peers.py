"""The loader in other people's training code, on two real ranks."""

from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler

from framework.loader.epochs import EpochInfo, sampler_batches, split_length
from support import python, read_json, two_ranks, write

SAMPLES = """
import json, os, random, warnings
from pathlib import Path
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler, IterableDataset
from framework import PlatformAgnosticDataLoader as DataLoader

class Samples:
    def __len__(self):
        return 15
    def __getitem__(self, index):
        return torch.tensor([index, random.random()], dtype=torch.float64)

def two_epochs(loader):
    return [torch.cat(list(loader)).tolist() for _ in range(2)]
"""
RANKS = """
from accelerate import Accelerator

class Shuffled(IterableDataset):
    def __init__(self, splits):
        self.generator, self.splits = random.Random(0), splits
    def __iter__(self):
        order = self.generator.sample(range(15), 15)
        return (Samples()[n] for n in (order[RANK::2] if self.splits else order))

RANK = int(os.environ["RANK"])
accelerator = Accelerator(cpu=True)
torch.manual_seed(RANK)
seen = {}

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).double())
loader = DataLoader(Samples(), 4, sampler=DistributedSampler(Samples()), num_workers=2, seed=0)
for batch in loader:
    model(batch).sum().backward()
if RANK == 0:
    kept = iter(loader)
    next(kept)
seen["ddp"] = two_epochs(loader)
assert len({str(next(iter(loader))) for _ in range(5)}) >= 4

model = accelerator.prepare(torch.nn.Linear(2, 1).double())
loader = DataLoader(Samples(), 3, shuffle=True, num_workers=1, split_by_rank=True)
for batch in loader:
    accelerator.backward(model(batch.to(accelerator.device)).sum())
    assert len(accelerator.gather(batch)) == 2 * len(batch)
assert len(loader) == 3
seen["accelerate"] = two_epochs(loader)
seen["split stream"] = two_epochs(DataLoader(Shuffled(False), 3, split_by_rank=True))
seen["own stream"] = two_epochs(DataLoader(Shuffled(True), 3, num_workers=0))

with warnings.catch_warnings(record=True) as caught:
    seen["prepared"] = two_epochs(accelerator.prepare(DataLoader(Samples(), 4, shuffle=True, num_workers=0)))
assert any("split_by_rank=True" in str(one.message) for one in caught)
try:
    list(DataLoader([0], sampler=[5], on_error="skip"))
except RuntimeError as error:
    assert "other ranks would wait" in str(error)
else:
    raise AssertionError
Path(f"rank{RANK}.json").write_text(json.dumps(seen))
dist.barrier()
os._exit(0)
"""


def indices(samples):
    return [int(index) for index, _ in samples]


def test_ddp_and_accelerate():
    two_ranks(write("ranks.py", SAMPLES + RANKS))
    zero, one = read_json("rank0.json"), read_json("rank1.json")
    for name in zero:
        first, second = (mine + theirs for mine, theirs in zip(zero[name], one[name], strict=True))
        assert set(indices(first)) == set(indices(second)) == set(range(15)), name
        assert len(first) == 15 + (name != "own stream"), name
        assert indices(first) != indices(second), name
        # One stream for both ranks repeats a whole sample to fill the last batch.
        if name not in ("prepared", "split stream"):
            assert len({draw for _, draw in first + second}) == 2 * len(first), name


LIGHTNING = """
import sys
import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(2, 1).double(), []
    def training_step(self, batch, _):
        self.seen.append([self.current_epoch, batch.tolist()])
        return self.layer(batch).sum()
    def validation_step(self, batch, _):
        pass
    def predict_step(self, batch, _):
        return batch[:, 0]
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

devices = int(sys.argv[1])

def fit(workers, checkpoint=None, callbacks=()):
    L.seed_everything(0, workers=True)
    trainer = L.Trainer(accelerator="cpu", devices=devices, max_epochs=3, logger=False,
                        callbacks=list(callbacks), enable_checkpointing=bool(callbacks))
    loader, model = DataLoader(Samples(), 3, shuffle=True, num_workers=workers), Model()
    trainer.fit(model, loader, DataLoader(Samples(), 4), ckpt_path=checkpoint)
    return trainer, model

by_step = ModelCheckpoint("saved", "{step}", save_top_k=-1, every_n_train_steps=1)
by_epoch = ModelCheckpoint("saved", "{epoch}", save_top_k=-1, monitor="step")
trainer, model = fit(2, callbacks=[by_step, by_epoch])
seen = {"whole": model.seen}
for name in "epoch=0", "step=4", "step=5":
    seen[name] = fit("auto", f"saved/{name}.ckpt")[1].seen
seen["predicted"] = torch.cat(trainer.predict(model, DataLoader(Samples(), 4, num_workers=1))).tolist()
Path(f"rank{trainer.global_rank}.json").write_text(json.dumps(seen))
trainer.strategy.barrier()
os._exit(0)
"""


@pytest.mark.full
@pytest.mark.parametrize("devices", [1, 2])
def test_lightning_trains_predicts_and_resumes_exactly(devices):
    done = python(write("fit.py", SAMPLES + LIGHTNING), devices)
    assert done.returncode == 0, done.stderr
    ranks, steps = [read_json(f"rank{rank}.json") for rank in range(devices)], {1: 5, 2: 3}[devices]
    for seen in ranks:
        assert [epoch for epoch, _ in seen["whole"]] == [n // steps for n in range(3 * steps)]
        for name, done_before in ("epoch=0", steps), ("step=4", 4), ("step=5", 5):
            assert seen[name] == seen["whole"][done_before:], name
    first_epoch = [n for seen in ranks for _, batch in islice(seen["whole"], steps) for n in indices(batch)]
    assert set(first_epoch) == {n for seen in ranks for n in seen["predicted"]} == set(range(15))


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, 30), st.integers(1, 5), st.integers(2, 5), st.booleans())
def test_split_ranks_get_equal_batches_and_repeat_as_little_as_they_can(size, batch_size, ranks, drop_last):
    sampler = BatchSampler(range(size), batch_size, drop_last)
    infos = (
        EpochInfo(0, 0, 0, n, ranks, True, True, batch_size, drop_last, "raise", 0, 0) for n in range(ranks)
    )
    shares = [[batch for _, batch in sampler_batches(sampler, own, 0)] for own in infos]
    assert {tuple(map(len, share)) for share in shares} == {tuple(map(len, shares[0]))}
    assert len(shares[0]) == split_length(sampler, ranks)
    served = [index for share in shares for batch in share for index in batch]
    if drop_last:
        assert sorted(served) == list(range(size - size % (batch_size * ranks)))
    else:
        assert set(served) == set(range(size))
        assert len(served) < size + ranks
