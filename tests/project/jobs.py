"""Models, losses, data and optimisers as users write them. Each sample is four numbers and a label."""

import gc
import os
import random
import threading
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from own import note, rank
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DistributedSampler, IterableDataset, TensorDataset, WeightedRandomSampler


def table(size=43, seed=0, ignored=0.0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(size, 4, generator=generator) + 0.5
    labels = (inputs[:, 0] > 0).long() + (inputs[:, 1] > 1)
    return inputs, labels.masked_fill(torch.rand(size, generator=generator) < ignored, -100)


class Augmented:
    def __init__(self, inputs, labels):
        self.inputs, self.labels, self.cache = inputs, labels, {}

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        plain = self.cache.setdefault(index, self.inputs[index].clone())
        return plain + 0.1 * torch.randn(4) + random.random() / 10, self.labels[index]


class Dividing(Augmented):
    def __getitem__(self, index):
        return self.inputs[index].div_(2), self.labels[index]


class Stream(IterableDataset):
    def __init__(self, inputs, labels):
        self.inputs, self.labels = inputs, labels
        self.generator, self.epoch, self.passes = random.Random(0), 0, 0

    def order(self):
        return range(len(self.labels))

    def __iter__(self):
        for index in self.order():
            yield self.inputs[index], self.labels[index]


class Shuffled(Stream):
    def order(self):
        return self.generator.sample(range(len(self.labels)), len(self.labels))


class ByEpoch(Stream):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def order(self):
        return np.random.default_rng(self.epoch).permutation(len(self.labels))


class CountsPasses(Stream):
    def order(self):
        yield from np.random.default_rng(self.passes).permutation(len(self.labels))
        self.passes += 1


class Unseeded(Stream):
    """As webdataset's shuffle, which takes its seed from the process and the time."""

    def order(self):
        return np.random.default_rng().permutation(len(self.labels))


class ByRank(Stream):
    def order(self):
        return range(rank(), len(self.labels) - 1, int(os.environ.get("WORLD_SIZE", "1")))


def data(kind="TensorDataset", ignored=0.0, val="TensorDataset", nan=None):
    splits = {"train": table(ignored=ignored), "val": table(19, 1, ignored)}
    for name, rows in (nan or {}).items():
        splits[name][0][rows, 1] = torch.nan
    kinds = {"train": globals()[kind], "val": globals()[val]}
    return {name: kinds[name](*tensors) for name, tensors in splits.items()}


def by_a_set():
    names = [f"class {n}" for n in range(3)]
    many = list(set(names + [f"other {n}" for n in range(20)]))
    numbers = [name for name in many if name in names]
    inputs, labels = table()
    note("order", many)
    return {"train": TensorDataset(inputs, torch.tensor([numbers.index(names[n]) for n in labels]))}


def by_rank():
    return {"train": TensorDataset(*table(seed=rank()))}


def weighted(dataset):
    return WeightedRandomSampler(torch.arange(1.0, len(dataset) + 1), len(dataset))


def distributed(dataset):
    return DistributedSampler(dataset)


def mlp(dropout=0.0):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3))


def lazy():
    return nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Tanh(), nn.LazyLinear(3))


class NormAct(nn.BatchNorm2d):
    """As timm's."""

    def forward(self, inputs):
        statistics = self.running_mean, self.running_var
        return F.batch_norm(inputs, *statistics, self.weight, self.bias, self.training).tanh()


class Normed(nn.Module):
    """BatchNorm of each kind: a subclass, checkpointed, with no weights, and frozen."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Sequential(nn.Conv2d(1, 3, 1, bias=False), NormAct(3), nn.Flatten())
        self.block = nn.Sequential(nn.Linear(12, 6, bias=False), nn.BatchNorm1d(6, momentum=None), nn.Tanh())
        self.bare, self.frozen = nn.BatchNorm1d(6, affine=False), nn.BatchNorm1d(6).eval()
        self.head = nn.Linear(6, 3)

    def forward(self, inputs):
        hidden = checkpoint(self.block, self.conv(inputs.view(-1, 1, 2, 2)), use_reentrant=False)
        return self.head(self.frozen(self.bare(hidden)))


class Forking(Normed):
    def forward(self, inputs):
        return super().forward(inputs) + (self.bare(inputs[:, [0, 1, 2, 3, 0, 1]]).mean() if rank() else 0)


class Cached(nn.Module):
    """Its tables grow with the largest input so far, and its counter is in no state_dict."""

    def __init__(self, persistent=False):
        super().__init__()
        self.layers = mlp()
        self.register_buffer("table", torch.zeros(0), persistent=persistent)

    def forward(self, inputs):
        places = (inputs[:, 0].abs() * 10).long()
        if places.max() >= len(self.table):
            self.table = torch.arange(places.max() + 1).sin()
        return self.layers(inputs + self.table[places, None])


class Stateful(nn.Module):
    """Whatever else a module may hold."""

    def __init__(self):
        super().__init__()
        self.first = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3))
        self.second, self.third = nn.Linear(3, 3), nn.Linear(3, 3)
        self.third.weight = self.second.weight
        self.phase, self.calls = nn.Parameter(torch.ones(3, dtype=torch.cfloat)), 0
        self.register_buffer("level", torch.zeros(()), persistent=False)
        self.register_buffer("first_mean", None)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]

    def forward(self, inputs):
        if self.training:
            self.calls += 1
            self.level.lerp_(inputs.mean(), 0.1)
            self.first_mean = inputs.mean() if self.first_mean is None else self.first_mean
        hidden = self.second(self.first(inputs - self.level - (self.first_mean or 0))).tanh()
        return self.third(hidden) * self.phase.real + self.calls % 3 * torch.eye(3)[0]


class Wrapping(nn.Module):
    """Around a part as `from_pretrained` gives it: in eval mode, with a frozen layer beside an adapter."""

    def __init__(self):
        super().__init__()
        adapted = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4))
        frozen = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.0)).requires_grad_(False)
        self.pretrained = nn.Sequential(adapted, frozen).eval()
        self.backbone = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).requires_grad_(False).eval()
        self.norm, self.head = nn.BatchNorm1d(4).eval(), nn.Linear(4, 3)

    def forward(self, inputs):
        return self.head(self.norm(self.backbone(self.pretrained(inputs))))


class Masking(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

    def forward(self, inputs):
        return super().forward(inputs.nan_to_num())


def in_bf16():
    return mlp().bfloat16()


class Mean:
    def loss(self, model, batch):
        return self.of(model(batch[0]), batch[1])

    def of(self, logits, labels):
        return F.cross_entropy(logits, labels)


class Tokens(Mean):
    """A mean over a mask, by hand: where that is empty, its gradient is NaN too."""

    def of(self, logits, labels):
        mask = labels >= 0
        losses = F.cross_entropy(logits, labels.clamp(min=0), reduction="none")
        right = (logits.argmax(1) == labels)[mask]
        return {"loss": (losses * mask).sum() / mask.sum(), "count": mask.sum(), "right": right}


class ClassWeights(Mean):
    def __init__(self, counts=True):
        self.weights, self.counts = torch.tensor([1.0, 3.0, 7.0]), counts

    def of(self, logits, labels):
        loss = F.cross_entropy(logits, labels, self.weights)
        return {"loss": loss, "count": self.weights[labels[labels >= 0]].sum()} if self.counts else loss


class Sum(Mean):
    def of(self, logits, labels):
        return F.cross_entropy(logits, labels, reduction="sum") / 8


class Contrastive(Mean):
    def of(self, logits, labels):
        return F.cross_entropy(logits @ logits.T, torch.arange(len(labels)))


class WrongCount(Contrastive):
    def of(self, logits, labels):
        return {"loss": super().of(logits, labels), "count": len(labels)}


class Gathering(Mean):
    """It compares the samples of all ranks itself."""

    def of(self, logits, labels):
        total = logits.detach().exp().sum()
        if torch.distributed.is_initialized() and not self.is_scoring:
            torch.distributed.all_reduce(total)
        return F.cross_entropy(logits, labels) + total.log()

    is_scoring = False


class Noise(Mean):
    def loss(self, model, batch):
        # In scoring, with the same noise each time.
        generator = None if model.training else torch.Generator().manual_seed(0)
        noise = torch.randn(len(batch[0]), 3, generator=generator)
        return F.mse_loss(model(batch[0]), noise)


class MixUp(Mean):
    def loss(self, model, batch):
        (inputs, labels), share = batch, np.random.beta(1, 1) if random.random() < 0.5 else 1.0
        logits = model(share * inputs + (1 - share) * inputs.flip(0))
        return share * self.of(logits, labels) + (1 - share) * self.of(logits, labels.flip(0))


def mixing(samples):
    inputs, labels = torch.utils.data.default_collate(samples)
    share = np.random.beta(1, 1)
    return share * inputs + (1 - share) * inputs.flip(0), labels


def masking(samples):
    """As a collator for masked language models."""
    inputs, labels = torch.utils.data.default_collate(samples)
    return inputs, labels.masked_fill(torch.rand(len(labels)) < 0.4, -100)


class Counting(Mean):
    def __init__(self):
        self.calls, self.centre = 0, torch.zeros(3)

    def loss(self, model, batch):
        self.calls += 1
        result = self.of(model(batch[0]), batch[1])
        self.centre += 1
        return result * (1 + self.calls / 100 + self.centre[0].item() / 100)

    def state_dict(self):
        return {"calls": self.calls, "centre": self.centre}

    def load_state_dict(self, state):
        self.calls, self.centre = state["calls"], state["centre"]


class Temperature(Mean):
    def __init__(self):
        self.log_scale, self.teacher = nn.Parameter(torch.zeros(())), nn.Linear(3, 3).eval()

    def of(self, logits, labels):
        loss = F.cross_entropy(self.teacher(logits) * self.log_scale.exp(), labels)
        return {"loss": loss, "scale": self.log_scale.exp()}


class WithHead(Mean):
    def __init__(self):
        self.head = nn.Linear(3, 3)

    def of(self, logits, labels):
        return F.cross_entropy(self.head(logits), labels)


class Penalty:
    """A step of its own, whose gradient penalty differentiates twice."""

    loss = Mean.loss
    of = Tokens.of

    def step(self, model, batch, update):
        inputs = batch[0].clone().requires_grad_()
        result = self.of(logits := model(inputs), batch[1])
        (slopes,) = torch.autograd.grad(logits.tanh().sum(), inputs, create_graph=True)
        update(result["loss"] + 0.1 * slopes.square().mean(), count=result["count"])
        return result


def normed_mlp():
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


class ScheduleFree(torch.optim.Optimizer):
    """It keeps two points, and `eval()` moves the weights from the one to the other (arXiv:2405.15682)."""

    def __init__(self, parameters, lr=0.1):
        super().__init__(parameters, {"lr": lr, "steps": 0, "train_mode": False})

    def train(self):
        self._move(True, 0.1)

    def eval(self):
        self._move(False, 1 - 1 / 0.9)

    @torch.no_grad()
    def _move(self, mode, share):
        for group in self.param_groups:
            for one in group["params"] if group["train_mode"] != mode else ():
                if "z" in self.state[one]:
                    one.lerp_(self.state[one]["z"], share)
            group["train_mode"] = mode

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            assert group["train_mode"]
            group["steps"] += 1
            for one in (one for one in group["params"] if one.grad is not None):
                z = self.state[one].setdefault("z", one.clone())
                one.lerp_(z, 1 / group["steps"])
                one.add_(one.grad, alpha=group["lr"] * (0.9 * (1 - 1 / group["steps"]) - 1))
                z.sub_(one.grad, alpha=group["lr"])


class OddState(torch.optim.Optimizer):
    """State of other types than its weights, and settings that are a type and a function."""

    def __init__(self, parameters, lr=0.1):
        super().__init__(parameters, {"lr": lr, "dtype": torch.bfloat16, "shape": torch.tanh})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for one in (one for one in group["params"] if one.grad is not None and not one.is_complex()):
                state = self.state[one] or {"speed": torch.zeros_like(one, dtype=group["dtype"])}
                state.setdefault("more", {"counts": [torch.tensor(0)], "name": "tanh"})["counts"][0] += 1
                assert (state["more"]["counts"][0].dtype, state["more"]["name"]) == (torch.int64, "tanh")
                one.sub_(state["speed"].mul_(0.9).add_(group["shape"](one.grad)), alpha=group["lr"])
                self.state[one] = state


class Killed(BaseException):
    """Nothing may be saved on the way out."""


class Kill:
    changes_result = False

    def __init__(self, step=0):
        self.step = step

    def on_step(self, event):
        if event.step == self.step:
            raise Killed


class NoteModes:
    def on_step(self, event):
        note("modes", [name for name, layer in event.run.model.named_modules() if not layer.training])


class Grow:
    def on_step(self, event):
        if event.step == 3:
            event.run.model.append(nn.PReLU())


class Blocking(Augmented):
    """Once `block` exists, one of its samples never arrives."""

    def __getitem__(self, index):
        if index == 20 and Path("block").exists():
            Path("blocked").touch()
            time.sleep(3600)
        return super().__getitem__(index)


class Failing(Augmented):
    def __getitem__(self, index):
        if index == 20 and Path("fail").exists():
            raise OSError("the share is gone")
        return super().__getitem__(index)


class EveryFourth(Augmented):
    def __getitem__(self, index):
        return super().__getitem__(index) if index % 4 else 1 / 0


class GivesNone(Augmented):
    def __getitem__(self, index):
        return None if index == 13 else super().__getitem__(index)


class FailsInValidation(Counting):
    def loss(self, model, batch):
        result = super().loss(model, batch)
        if not model.training and Path("fail").exists() and self.calls > 3:
            raise KeyError("a typo")
        return result


class CountsTensors(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

    def forward(self, inputs):
        if not self.training:
            note("tensors", sum(type(one) is torch.Tensor for one in gc.get_objects()))
        # Every answer is right, so that no mistakes are kept for the report.
        return 0 * super().forward(inputs) + F.one_hot((inputs[:, 0] > 0).long() + (inputs[:, 1] > 1), 3)


def rare_class():
    inputs, labels = table(400)
    return {"train": TensorDataset(inputs, labels * (torch.arange(400) < 3))}


class FromGenerator(Stream):
    def __init__(self, inputs, labels):
        self.samples = (pair for _ in range(9) for pair in zip(inputs, labels, strict=True))

    def __iter__(self):
        return self.samples


class NoisyWeights(ClassWeights):
    def loss(self, model, batch):
        return self.of(model(batch[0] + 0.01 * torch.randn_like(batch[0])), batch[1])


class Unreduced(ClassWeights):
    def of(self, logits, labels):
        return super().of(logits, labels) | {
            "loss": F.cross_entropy(logits, labels, self.weights, reduction="none")
        }


class Locking(Counting):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class Spoiling(Mean):
    """Its second step is not finite, whatever the samples."""

    calls = 0

    def loss(self, model, batch):
        self.calls += model.training
        return super().loss(model, batch) * (torch.inf if self.calls == 2 and model.training else 1)


def spectral():
    return nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 8)), nn.Linear(8, 3))


def scripted():
    return torch.jit.script(normed_mlp())


class Casting(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 3, dtype=torch.bfloat16))

    def forward(self, inputs):
        return super().forward(inputs.bfloat16())


def with_part_in_eval_mode():
    return nn.Sequential(normed_mlp().eval(), nn.Linear(3, 3))


def frozen_under_a_head():
    return nn.Sequential(mlp().requires_grad_(False), nn.Linear(3, 3)).eval()


class Unfreeze:
    def on_epoch_end(self, event):
        event.run.model.requires_grad_(True)
