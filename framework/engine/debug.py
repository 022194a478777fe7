"""The checks of `run.debug`, finding the samples behind a NaN, and previews of a batch."""

import copy
import logging
import math
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from framework.config.schema import Config
from framework.data.batching import MicroBatch
from framework.data.dataset import inputs_and_labels
from framework.engine.batch_norm import is_batch_norm
from framework.engine.callbacks import Progress, Run
from framework.engine.devices import move_to_device, print_options, seeded_on
from framework.engine.distributed import Ranks, is_sharded
from framework.engine.dry_run import (
    MAX_BYTES_COPIED,
    host_copy,
    lists_of_samples,
    preserved,
    rows_of,
    task_copy,
)
from framework.engine.model_state import tensors_in
from framework.engine.precision import MixedPrecision
from framework.engine.prefetch import Namer
from framework.engine.update import FIX_DATA_HINT, NOT_FINITE_HINT
from framework.host.errors import InputError, RunError, SettingError
from framework.loader.collate import BatchError, check_batch
from framework.loader.workers import array_bytes
from framework.tasks.base import as_result, members_of

log = logging.getLogger("crosstrain")

# The two causes that a sample can have for a NaN step. Checkpoints store these words.
_IN_DATA, _IN_LOSS = "NaN or infinity in", "a loss that is not finite for"
NAN_HINT = (
    "Fill in those values, mask them in the model, or set data.on_error=skip to leave such samples out."
)
MAX_NAMED = 8
_MAX_BAD_SAMPLES_KEPT = 1000

# The limits of a preview.
_MAX_SAMPLES, _MAX_FIELDS, _MAX_VALUES, _MAX_CHARACTERS = 16, 16, 8, 80
_LONGEST_SIDE, _MAX_LABEL_VALUES = 256, 1 << 16


@contextmanager
def debug_mode(config: Config) -> Iterator[None]:
    """Under `run.debug`, turn on anomaly detection and print arrays in full, inside the block."""
    with ExitStack() as settings:
        if config.run.debug:
            # fp16 overflows on purpose, to find its scale.
            check_nan = config.training.precision != "fp16"
            settings.enter_context(torch.autograd.set_detect_anomaly(True, check_nan))
            settings.enter_context(print_options(threshold=sys.maxsize))
            settings.enter_context(np.printoptions(threshold=sys.maxsize))
        yield


class BatchChecks:
    """Under `run.debug`, finds NaN and Inf in batches, and labels for which the model has no output."""

    def __init__(self, model: nn.Module, task: Any, is_on: bool) -> None:
        self._model, self._task, self._is_on = model, members_of(task), is_on
        self._has_warned = False
        # The problems of the latest micro-batch that had any, since `watch` began.
        self.finding: str | None = None

    def watching(self, micro_batches: Iterable[MicroBatch], names: Namer) -> AbstractContextManager[Any]:
        """`watch` for a block, which leaves no hook on the model if it raises."""
        return closing(self.watch(micro_batches, names)) if self._is_on else nullcontext(micro_batches)

    def watch(self, micro_batches: Iterable[MicroBatch], names: Namer) -> Generator[MicroBatch, None, None]:
        if not self._is_on:
            yield from micro_batches
            return
        self.finding = None
        for micro_batch in micro_batches:
            check = partial(self._check, names(micro_batch.info))
            check(self._fields(micro_batch.batch))
            with ExitStack() as hooks:
                if self._task.has_class_labels:
                    hook = partial(_check_labels, check, inputs_and_labels(micro_batch.batch)[1])
                    hooks.enter_context(self._model.register_forward_hook(hook))
                yield micro_batch

    def _fields(self, batch: Any) -> Any:
        if not self._task.has_standard_loss:
            return batch
        used: Sequence[Any] = inputs_and_labels(batch)
        if isinstance(batch, Mapping):
            return {name: value for name, value in batch.items() if any(value is one for one in used)}
        return {"inputs": used[0], "labels": used[1]}

    def _check(self, names: list[str], fields: Any, **expected: Any) -> None:
        try:
            check_batch(fields, same_size=False, names=names, **expected)
        except BatchError as error:
            self._report(str(error))
        except ValueError:
            # It holds no tensors, as a task that takes text may want.
            pass

    def _report(self, problems: str) -> None:
        if self._task.has_standard_loss:
            raise RunError(problems) from None
        self.finding = problems
        if not self._has_warned:
            self._has_warned = True
            log.warning("%s\nThe run goes on, as your task may expect that.", problems)


def _check_labels(check: Callable[..., None], labels: Tensor, _: nn.Module, __: Any, logits: Any) -> None:
    """Only the outputs tell how many classes a model of the user's own has."""
    if isinstance(logits, Tensor) and logits.ndim == 2 and labels.ndim == 1:
        check({"labels": labels}, num_classes=logits.shape[1])


# The samples behind a NaN


def find_bad_samples(
    named_batches: Sequence[tuple[Any, list[str]]], run: Run, amp: MixedPrecision, ranks: Ranks
) -> dict[str, str]:
    """Find the samples that made a step NaN, and return each one's cause by its name.

    `named_batches` are micro-batches with their samples' names. All ranks call this together.
    """
    found: dict[str, str] = {}
    # A user's loss may call on the other ranks, as a sharded model does.
    calls_no_rank = members_of(run.task).has_standard_loss and run.config.run.strategy != "fsdp"
    may_run = ranks.size == 1 or calls_no_rank
    non_finite: list[tuple[Any, list[str]]] = []
    for batch, names in named_batches:
        # A batch may have any form.
        with suppress(Exception):
            if rows := non_finite_rows(batch, len(names)):
                micro_batch = move_to_device(rows_of(batch, len(names), rows), torch.device("cpu"))
                non_finite.append((micro_batch, [names[row] for row in rows]))
    # Every rank tries each, in case the loss calls on the others.
    for micro_batch, names in chain.from_iterable(ranks.gather(non_finite)):
        if not ranks.gather(_model_masks_nan(micro_batch, run, amp))[0]:
            found |= dict.fromkeys(names, _IN_DATA)
    for batch, names in named_batches if may_run else ():
        # A model may refuse to be copied.
        with suppress(Exception):
            if found.keys().isdisjoint(names):
                found |= {names[row]: _IN_LOSS for row in _rows_with_bad_loss(batch, len(names), run, amp)}
    return {name: cause for theirs in ranks.gather(found) for name, cause in theirs.items()}


def record_bad_step(
    found: dict[str, str],
    run: Run,
    progress: Progress,
    describe_batch: Callable[[int], str],
    save: Callable[[], None],
) -> None:
    """Count a step that was skipped for NaN or Inf and warn of it, or raise if the run can't go on.

    `found` comes from `find_bad_samples`. `describe_batch` names up to so many of the batch's samples.
    """
    if len(progress.culprits) < _MAX_BAD_SAMPLES_KEPT:
        progress.culprits |= found
    problem = f"The loss or its gradient is not finite in step {progress.step + 1}"
    cause = f"{describe_bad_samples(found, run)} " if found else ""
    if _IN_DATA in found.values() and run.config.data.on_error != "skip":
        # The data has to change, so no resume could repeat an unbroken run.
        progress.stream_checksum = None
        save()
        raise InputError(f"{problem}. {cause}{NAN_HINT}")
    budget = run.config.run.max_skipped_steps
    if progress.skipped_steps >= budget:
        spent = f"Steps like it have used up run.max_skipped_steps={budget}"
        hint = FIX_DATA_HINT if found else NOT_FINITE_HINT
        raise RunError(f"{problem}, on {describe_batch(4096)}.\n{cause}{spent}. {hint}")
    progress.skipped_steps += 1
    skipped = f"The step is skipped ({progress.skipped_steps} of {budget})"
    log.warning("%s, on %s. %s%s.", problem, describe_batch(MAX_NAMED), cause, skipped)


def skip_nan_samples(
    micro_batches: Iterator[MicroBatch], progress: Progress, names: Namer
) -> Iterator[MicroBatch]:
    """Once a step has shown that the model can't take NaN, drop such samples before they reach it."""
    if _IN_DATA not in progress.culprits.values():
        yield from micro_batches
        return
    for micro_batch in micro_batches:
        info = micro_batch.info
        found = non_finite_rows(micro_batch.batch, info.samples * info.repeats) if info.samples else []
        if rows := [row for row in found if row < info.samples]:
            yield without_rows(micro_batch, rows, names(info), "train")
        else:
            yield micro_batch


def describe_bad_samples(causes: Mapping[str, str], run: Run) -> str:
    """Such as "There is NaN or infinity in sample 7." """
    clauses = []
    for cause in _IN_DATA, _IN_LOSS:
        if names := [name for name in causes if causes[name] == cause]:
            rest = f" and {len(names) - MAX_NAMED:,} more" * (len(names) > MAX_NAMED)
            clauses.append(f"{cause} sample{'s' * (len(names) > 1)} {', '.join(names[:MAX_NAMED])}{rest}")
    doubt = ", if data.collate keeps the samples' order" if run.config.data.collate else ""
    return f"There is {', and '.join(clauses)}{doubt}."


def non_finite_rows(batch: Any, count: int) -> list[int]:
    """The rows of a batch of `count` that hold NaN or Inf."""
    non_finite, listed = torch.zeros(count, dtype=torch.bool), lists_of_samples(batch, count)
    in_lists = set(map(id, tensors_in(listed)))
    stacked = [one for one in tensors_in(batch) if one.shape[:1] == (count,) and id(one) not in in_lists]

    def rows_with(test: Callable[[Tensor], Tensor], part: Any) -> Tensor:
        if isinstance(part, Tensor):
            return test(part).reshape(count, -1).any(1).cpu()
        return torch.tensor([any(test(one.to_dense()).any() for one in tensors_in(entry)) for entry in part])

    for part in [*listed, *(one for one in stacked if one.numel() and one.is_floating_point())]:
        rows = rows_with(lambda one: ~one.isfinite(), part)
        # An infinity that all samples have, as in a mask, points to none.
        non_finite |= rows_with(torch.isnan, part) if count > 1 and rows.all() else rows
    return list(non_finite.nonzero().flatten().tolist())


def without_rows(micro_batch: MicroBatch, rows: list[int], names: list[str], split: str) -> MicroBatch:
    """Drop rows from a micro-batch, as if their samples had been unreadable. `names` has one for each row."""
    batch, info = micro_batch
    kept = [row for row in range(info.samples) if row not in rows]
    labels = (f"{split} sample {names[row]}" if names[row].isdecimal() else names[row] for row in rows)
    skipped = (*info.skipped, *((label, f"{label}: it holds NaN or infinity") for label in labels))
    # As for unreadable ones: a rank needs a stand-in, and BatchNorm two samples.
    repeats = 2 if len(kept) < 2 and split == "train" else 1
    batch = rows_of(batch, info.samples * info.repeats, (kept or [0]) * repeats)
    for tensor in () if kept else (one for one in tensors_in(batch) if one.is_floating_point()):
        tensor.nan_to_num_(0.0, 0.0, 0.0)
    return MicroBatch(batch, info._replace(samples=len(kept), skipped=skipped, repeats=repeats))


def _for_a_trial(model: nn.Module, task: Any) -> nn.Module:
    """Keep BatchNorm from spreading one sample's NaN. Beside `evaluate`, `loss` may need train mode."""
    for layer in filter(is_batch_norm, model.modules()) if members_of(task).evaluate else [model]:
        layer.eval()
    return model


def _model_masks_nan(batch: Any, run: Run, amp: MixedPrecision) -> bool:
    """Whether the loss and the gradients are finite on a batch that holds NaN or Inf."""
    model = run.model
    if members_of(run.task).step or any(map(is_sharded, model.parameters())):
        return False
    with suppress(Exception), preserved(model, run.task), seeded_on(run.device, 0), torch.enable_grad():
        with amp.autocast(cache=False):
            task = task_copy(run.task, model)
            loss = as_result(task.loss(_for_a_trial(model, task), move_to_device(batch, run.device)))["loss"]
        weights = [one for one in model.parameters() if one.requires_grad]
        found = torch.autograd.grad(loss, weights, allow_unused=True)
        return all(one.to_dense().isfinite().all() for one in (loss, *found) if one is not None)
    return False


def _rows_with_bad_loss(batch: Any, count: int, run: Run, amp: MixedPrecision) -> list[int]:
    """Bisect the batch, on a copy of the model and the task, so that the run's result does not change."""
    if count < 2 or array_bytes(list(run.model.parameters())) > MAX_BYTES_COPIED:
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
        _for_a_trial(model, task)
        found = list(islice(search(0, count), MAX_NAMED + 1))
    # If many fail, the cause is in the weights.
    return found if len(found) <= min(MAX_NAMED, count // 2) else []


# Previews for the report


class SamplePreview(NamedTuple):
    """What the report shows of one sample."""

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


class KeptBatch:
    """A copy of a micro-batch and its outputs. The task's `visualize` gets it once training is over."""

    def __init__(self, micro_batch: MicroBatch) -> None:
        self.samples = micro_batch.info.samples
        self.outputs: Any = None
        self.error: str | None = None
        self.batch = self.copy_of(micro_batch.batch)

    def copy_of(self, value: Any) -> Any:
        try:
            return host_copy(value)
        except Exception as error:
            self.error = f"{type(error).__name__}: {error}"
            return None


class BatchPreview:
    """Describes the run's first batch for the report, without keeping any of it alive."""

    def __init__(self) -> None:
        # Set for a task with `visualize`, which needs the batch itself.
        self.keeps_batch = False
        self.kept: list[KeptBatch] = []
        self.fields: list[Field] = []
        # Only of images.
        self.images: list[SamplePreview] = []
        self.labels: Tensor | None = None
        self._is_done = False

    def watch(self, micro_batches: Iterator[MicroBatch]) -> Iterator[MicroBatch]:
        return micro_batches if self._is_done else self._preview_first(micro_batches)

    def _preview_first(self, micro_batches: Iterator[MicroBatch]) -> Iterator[MicroBatch]:
        for micro_batch in micro_batches:
            if micro_batch.info.samples and not self._is_done:
                self._is_done = True
                self.kept = [KeptBatch(micro_batch)] if self.keeps_batch else []
                # A batch may be anything at all, and is no less fit for training if it can't be shown.
                with suppress(Exception):
                    self._copy(micro_batch.batch, micro_batch.info.samples * micro_batch.info.repeats)
            yield micro_batch

    def _copy(self, batch: Any, count: int) -> None:
        listed = lists_of_samples(batch, count)
        leaves = list(islice(_named_leaves("batch", batch, listed), _MAX_FIELDS))
        self.fields = [_field(name, value) for name, value in leaves]
        candidates = [value for _, value in leaves]
        with suppress(SettingError):
            inputs, labels = inputs_and_labels(batch)
            candidates.insert(0, inputs)
            if labels.ndim in (1, 2) and labels[0].numel() <= _MAX_LABEL_VALUES:
                self.labels = labels[:_MAX_SAMPLES].detach().to("cpu", copy=True)
        # One image of 3 x 32 x 32 is no batch of three grey ones.
        stacked = [one for one in candidates if isinstance(one, Tensor) and one.ndim > 2 and len(one)]
        stacked = [one for one in stacked if one.ndim > 3 or (len(one) == count and not listed)]
        for one in [*listed, *stacked]:
            if isinstance(one[0], Tensor) and _as_planes(one[0]) is not None:
                self.images = [preview_sample(sample) for sample in one[:_MAX_SAMPLES]]
                return


def preview_sample(sample: Any) -> SamplePreview:
    if not isinstance(sample, Tensor):
        return SamplePreview(_short_text(sample))
    if (planes := _as_planes(sample.detach())) is None:
        return SamplePreview(_first_values(sample))
    stride = math.ceil(max(planes.shape) / _LONGEST_SIDE)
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


def _named_leaves(name: str, value: Any, listed: list[Any]) -> Iterator[tuple[str, Any]]:
    """Of the `listed` parts, which have an entry for each sample, only the first sample's."""
    is_list = isinstance(value, list | tuple) and not all(isinstance(one, str | int | float) for one in value)
    if isinstance(value, Mapping) or is_list:
        value = value[:1] if any(value is one for one in listed) else value
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named_leaves(f"{name}[{key!r}]", inner, listed)
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        yield name, torch.from_numpy(value.copy())
    else:
        yield name, value


def _field(name: str, value: Any) -> Field:
    if isinstance(value, list | tuple) and value:
        return Field(name, f"[{len(value)}]", type(value[0]).__name__, "", _short_text(value[0]))
    if not isinstance(value, Tensor) or value.is_nested or value.layout != torch.strided:
        return Field(name, "", type(value).__name__, "", _short_text(value))
    first, span, values = torch.atleast_1d(value.detach())[:_MAX_SAMPLES], "", ""
    if first.numel() and not first.is_complex():
        # torch can't compare its wider unsigned types.
        comparable = first if first.dtype.is_signed or first.itemsize == 1 else first.double()
        low, high = (_number(one.item()) for one in comparable.aminmax())
        span, values = f"{low} to {high}", _first_values(first[0])
    return Field(name, str(list(value.shape)), str(value.dtype).removeprefix("torch."), span, values)


def _first_values(sample: Tensor) -> str:
    values = map(_number, sample.flatten()[:_MAX_VALUES].tolist())
    return ", ".join([*values, *["..."] * (sample.numel() > _MAX_VALUES)])


def _number(value: float) -> str:
    return f"{value:.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def _short_text(value: Any) -> str:
    """Of plain values only: a user's `__str__` may do anything."""
    text = str(value) if isinstance(value, str | int | float) else ""
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:_MAX_CHARACTERS]}..."
