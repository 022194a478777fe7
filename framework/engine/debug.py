"""`run.debug`, finding the samples behind a NaN, and previews of a batch."""

import copy
import logging
import math
import re
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch._tensor_str import printoptions

from framework.config.schema import Config
from framework.data.batching import MicroBatch, MicroBatchInfo
from framework.data.dataset import inputs_and_labels
from framework.engine.callbacks import Run
from framework.engine.devices import move_to_device, seeded_on
from framework.engine.distributed import Ranks, is_sharded
from framework.engine.dry_run import preserved, rows_of, task_copy, tensors_in
from framework.engine.precision import MixedPrecision
from framework.host.errors import RunError, SettingError
from framework.loader.collate import check_batch
from framework.loader.workers import array_bytes
from framework.tasks.base import as_result
from framework.tasks.builtin import BuiltInTask, Classification

log = logging.getLogger("crosstrain")

IN_DATA, IN_LOSS = "NaN or infinity in", "a loss that is not finite for"
NAN_HINT = (
    "Fill in those values, mask them in the model, or set data.on_error=skip to leave such samples out."
)
MOST_NAMED = 8
MOST_BYTES_COPIED = 2**28

MOST_SAMPLES, MOST_FIELDS, MOST_VALUES, MOST_CHARACTERS = 16, 16, 8, 80
LONGEST_SIDE, MOST_LABEL_VALUES = 256, 1 << 16


@contextmanager
def debug_mode(config: Config) -> Iterator[None]:
    """torch's and numpy's switches, put back afterwards for the program that called us."""
    with ExitStack() as switches:
        if config.run.debug:
            # fp16 overflows on purpose, to find its scale.
            check_nan = config.training.precision != "fp16"
            switches.enter_context(torch.autograd.set_detect_anomaly(True, check_nan))
            switches.enter_context(printoptions(threshold=sys.maxsize))
            switches.enter_context(np.printoptions(threshold=sys.maxsize))
        yield


class BadBatchError(RunError):
    pass


class Finding(NamedTuple):
    faults: str
    # Counted from the start of what was watched, and within that batch on this rank.
    batch: int
    shard: int
    share: MicroBatchInfo

    def naming(self, names: Callable[[int], str]) -> str:
        """The faults, with the sample that each row holds."""

        def named(rows: re.Match[str]) -> str:
            numbers = [int(row) for row in rows[1].split(", ")]
            # A collate may make other rows, and those after a skipped sample have moved up.
            if self.share.skipped or max(numbers) >= self.share.samples:
                return rows[0]
            return f"in sample{'s' * (len(numbers) > 1)} {', '.join(map(names, numbers))}"

        return re.sub(r"in rows? (\d+(?:, \d+)*)", named, self.faults)


class BatchChecks:
    """Finds values that are not finite, and labels for which the model has no output."""

    def __init__(self, model: nn.Module, task: Any, is_on: bool) -> None:
        self._model, self._task, self._is_on = model, task, is_on
        self._has_warned = False
        # Of the latest shard that had a fault, in what is being watched.
        self.finding: Finding | None = None

    def watch(self, parts: Iterable[MicroBatch]) -> Generator[MicroBatch, None, None]:
        if not self._is_on:
            yield from parts
            return
        self.finding, batch, shard = None, 0, 0
        for part in parts:
            check, fields = partial(self._check, (batch, shard, part.share)), self._fields(part.batch)
            check(fields)
            with ExitStack() as hooks:
                if isinstance(self._task, Classification):
                    hook = partial(_check_labels, check, inputs_and_labels(part.batch)[1])
                    hooks.enter_context(self._model.register_forward_hook(hook))
                yield part
            batch, shard = (batch + 1, 0) if part.share.last else (batch, shard + 1)

    def _fields(self, batch: Any) -> Any:
        if not isinstance(self._task, BuiltInTask):
            return batch
        used: Sequence[Any] = inputs_and_labels(batch)
        if isinstance(batch, Mapping):
            return {name: value for name, value in batch.items() if any(value is one for one in used)}
        return {"inputs": used[0], "labels": used[1]}

    def _check(self, place: tuple[int, int, MicroBatchInfo], fields: Any, **expected: Any) -> None:
        try:
            check_batch(fields, same_size=False, **expected)
        except ValueError as error:
            # Otherwise it holds no tensors, as a task that takes text may want.
            if "\n" not in str(error):
                return
            self.finding = Finding(str(error), *place)
        else:
            return
        if isinstance(self._task, BuiltInTask):
            raise BadBatchError(self.finding.faults)
        if not self._has_warned:
            self._has_warned = True
            log.warning("%s\nThe run goes on, as your task may expect that.", self.finding.faults)


def _check_labels(check: Callable[..., None], labels: Tensor, _: nn.Module, __: Any, logits: Any) -> None:
    """Only the outputs tell how many classes a model of the user's own has."""
    if isinstance(logits, Tensor) and logits.ndim == 2 and labels.ndim == 1:
        check({"labels": labels}, num_classes=logits.shape[1])


def find_bad_samples(
    shards: Sequence[tuple[Any, list[str]]], run: Run, amp: MixedPrecision, ranks: Ranks
) -> dict[str, str]:
    """Each one's fault, by its name. `shards` are batches with their samples' names. All ranks call this."""
    found: dict[str, str] = {}
    # A user's loss may call on the other ranks, as a sharded model does.
    may_run = ranks.size == 1 or (isinstance(run.task, BuiltInTask) and run.config.run.strategy != "fsdp")
    spoilt: list[tuple[Any, list[str]]] = []
    for batch, names in shards:
        # A batch may have any form.
        with suppress(Exception):
            if rows := non_finite_rows(batch, len(names)):
                part = move_to_device(rows_of(batch, len(names), rows), torch.device("cpu"))
                spoilt.append((part, [names[row] for row in rows]))
    # Every rank tries each, in case the loss calls on the others.
    for part, names in chain.from_iterable(ranks.gather(spoilt)):
        if not ranks.gather(_masks(part, run, amp))[0]:
            found |= dict.fromkeys(names, IN_DATA)
    for batch, names in shards if may_run else ():
        # A model may refuse to be copied.
        with suppress(Exception):
            if found.keys().isdisjoint(names):
                found |= {names[row]: IN_LOSS for row in _rows_with_bad_loss(batch, len(names), run, amp)}
    return {name: fault for theirs in ranks.gather(found) for name, fault in theirs.items()}


def describe_bad_samples(faults: Mapping[str, str], run: Run) -> str:
    """Such as "There is NaN or infinity in sample 7." """
    clauses = []
    for fault in IN_DATA, IN_LOSS:
        if names := [name for name in faults if faults[name] == fault]:
            rest = f" and {len(names) - MOST_NAMED:,} more" * (len(names) > MOST_NAMED)
            clauses.append(f"{fault} sample{'s' * (len(names) > 1)} {', '.join(names[:MOST_NAMED])}{rest}")
    doubt = ", if data.collate keeps the samples' order" if run.config.data.collate else ""
    return f"There is {', and '.join(clauses)}{doubt}."


def non_finite_rows(batch: Any, count: int) -> list[int]:
    spoilt = torch.zeros(count, dtype=torch.bool)
    for tensor in tensors_in(batch):
        if tensor.shape[:1] == (count,) and tensor.numel() and tensor.is_floating_point():
            rows = ~tensor.isfinite().reshape(count, -1).all(1).cpu()
            # An infinity that all samples have, as in a mask, points to none.
            spoilt |= rows if count == 1 or not rows.all() else tensor.isnan().reshape(count, -1).any(1).cpu()
    return list(spoilt.nonzero().flatten().tolist())


def without_rows(part: MicroBatch, rows: list[int], names: list[str], split: str) -> MicroBatch:
    """As if those samples had not been readable. `names` has one for each row."""
    batch, share = part
    kept = [row for row in range(share.samples) if row not in rows]
    labels = (f"{split} sample {names[row]}" if names[row].isdecimal() else names[row] for row in rows)
    skipped = (*share.skipped, *((label, f"{label}: it holds NaN or infinity") for label in labels))
    # As for unreadable ones: a rank needs a stand-in, and BatchNorm two samples.
    repeats = 2 if len(kept) < 2 and split == "train" else 1
    batch = rows_of(batch, share.samples * share.repeats, (kept or [0]) * repeats)
    for tensor in () if kept else (one for one in tensors_in(batch) if one.is_floating_point()):
        tensor.nan_to_num_(0.0, 0.0, 0.0)
    return MicroBatch(batch, share._replace(samples=len(kept), skipped=skipped, repeats=repeats))


def _masks(batch: Any, run: Run, amp: MixedPrecision) -> bool:
    """Whether the loss and gradients are finite on a batch that is not."""
    model = run.model
    if hasattr(run.task, "step") or any(map(is_sharded, model.parameters())):
        return False
    with suppress(Exception), preserved(model, run.task), seeded_on(run.device, 0), torch.enable_grad():
        with amp.autocast(cache=False):
            loss = as_result(
                task_copy(run.task, model).loss(model.eval(), move_to_device(batch, run.device))
            )["loss"]
        weights = [one for one in model.parameters() if one.requires_grad]
        found = torch.autograd.grad(loss, weights, allow_unused=True)
        return all(one.to_dense().isfinite().all() for one in (loss, *found) if one is not None)
    return False


def _rows_with_bad_loss(batch: Any, count: int, run: Run, amp: MixedPrecision) -> list[int]:
    """On a copy of the model and task, so that the run goes on as if nobody had looked."""
    if count < 2 or array_bytes(list(run.model.parameters())) > MOST_BYTES_COPIED:
        return []

    def search(start: int, end: int) -> Iterator[int]:
        rows = move_to_device(rows_of(batch, count, slice(start, end)), run.device)
        if as_result(task.loss(model, rows))["loss"].isfinite():
            return
        if end - start == 1:
            yield start
        else:
            yield from search(start, (start + end) // 2)
            yield from search((start + end) // 2, end)

    with seeded_on(run.device, 0), torch.no_grad(), amp.autocast(cache=False):
        model, task = copy.deepcopy((run.model, run.task))
        # Or BatchNorm would spread one sample's fault over the others.
        model.eval()
        found = list(islice(search(0, count), MOST_NAMED + 1))
    # If many fail, the fault is in the weights.
    return found if len(found) <= min(MOST_NAMED, count // 2) else []


class SamplePreview(NamedTuple):
    """At one sample."""

    # Its first values.
    text: str
    # If it looks like an image: up to three channels, height and width.
    planes: Tensor | None = None


class Field(NamedTuple):
    """A tensor, or some other value, of a batch."""

    name: str
    shape: str
    dtype: str
    range: str
    values: str


class BatchPreview:
    def __init__(self) -> None:
        self.fields: list[Field] = []
        # Only of images.
        self.looks: list[SamplePreview] = []
        self.labels: Tensor | None = None
        self._has_looked = False

    def watch(self, parts: Iterator[MicroBatch]) -> Iterator[MicroBatch]:
        return parts if self._has_looked else self._looking(parts)

    def _looking(self, parts: Iterator[MicroBatch]) -> Iterator[MicroBatch]:
        for part in parts:
            if part.share.samples and not self._has_looked:
                self._has_looked = True
                # A batch may be anything at all, and is no less fit for training if it can't be shown.
                with suppress(Exception):
                    self._copy(part.batch)
            yield part

    def _copy(self, batch: Any) -> None:
        leaves = list(islice(_leaves("batch", batch), MOST_FIELDS))
        self.fields = [_field(name, value) for name, value in leaves]
        candidates = [value for _, value in leaves]
        with suppress(SettingError):
            inputs, labels = inputs_and_labels(batch)
            candidates.insert(0, inputs)
            if labels.ndim in (1, 2) and labels[0].numel() <= MOST_LABEL_VALUES:
                self.labels = labels[:MOST_SAMPLES].detach().to("cpu", copy=True)
        for one in candidates:
            if isinstance(one, Tensor) and one.ndim and len(one) and _as_planes(one[0]) is not None:
                self.looks = [look_at(sample) for sample in one[:MOST_SAMPLES]]
                return


def look_at(sample: Any) -> SamplePreview:
    if not isinstance(sample, Tensor):
        return SamplePreview(_in_words(sample))
    if (planes := _as_planes(sample.detach())) is None:
        return SamplePreview(_first_values(sample))
    stride = math.ceil(max(planes.shape) / LONGEST_SIDE)
    shown = planes[: 3 if len(planes) >= 3 else 1, ::stride, ::stride]
    return SamplePreview("", shown.to("cpu", torch.float32, copy=True))


def _as_planes(sample: Tensor) -> Tensor | None:
    if not (sample.is_floating_point() or sample.dtype == torch.uint8):
        return None
    match tuple(sample.shape):
        # Any other matrix is more likely a sequence.
        case (height, width) if height == width >= 8:
            return sample[None]
        case (channels, height, width) if 0 < channels <= min(height, width) and min(height, width) > 1:
            return sample
        case (height, width, 1 | 3 | 4) if min(height, width) > 4:
            return sample.permute(2, 0, 1)
    return None


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    is_list = isinstance(value, list | tuple) and not all(isinstance(one, str | int | float) for one in value)
    if isinstance(value, Mapping) or is_list:
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(f"{name}[{key!r}]", inner)
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        yield name, torch.from_numpy(value.copy())
    else:
        yield name, value


def _field(name: str, value: Any) -> Field:
    if isinstance(value, list | tuple) and value:
        return Field(name, f"[{len(value)}]", type(value[0]).__name__, "", _in_words(value[0]))
    if not isinstance(value, Tensor) or value.is_nested or value.layout != torch.strided:
        return Field(name, "", type(value).__name__, "", _in_words(value))
    first, span, values = torch.atleast_1d(value.detach())[:MOST_SAMPLES], "", ""
    if first.numel() and not first.is_complex():
        # torch can't compare its wider unsigned types.
        comparable = first if first.dtype.is_signed or first.itemsize == 1 else first.double()
        low, high = (_number(one.item()) for one in comparable.aminmax())
        span, values = f"{low} to {high}", _first_values(first[0])
    return Field(name, str(list(value.shape)), str(value.dtype).removeprefix("torch."), span, values)


def _first_values(sample: Tensor) -> str:
    values = map(_number, sample.flatten()[:MOST_VALUES].tolist())
    return ", ".join([*values, *["..."] * (sample.numel() > MOST_VALUES)])


def _number(value: float) -> str:
    return f"{value:.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def _in_words(value: Any) -> str:
    """Of plain values only: a user's `__str__` may do anything."""
    text = str(value) if isinstance(value, str | int | float) else ""
    return text if len(text) <= MOST_CHARACTERS else f"{text[:MOST_CHARACTERS]}..."
