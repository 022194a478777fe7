"""Times each stage of a step by wrapping the real code, in this process, and puts that back afterwards."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.data import Dataset

from framework.data import augment, augmentation, shards
from framework.data.image_files import ImageFiles
from framework.data.listing import ArrayStore
from framework.data.samples import Samples
from framework.engine import feed, stepper
from framework.loader.parts import CONTAINERS, LONG, entry_count, parts_of
from framework.workflows.profiling.workload import Workload, wait_for

MOST_PARTS = 20_000


class Stage(NamedTuple):
    # "reading", "transform", "collation" or "step".
    kind: str
    name: str


READING, DECODING = Stage("reading", "reading"), Stage("reading", "decoding")
COLLATION = Stage("collation", "collation")
TRANSFER, FORWARD, BACKWARD, OPTIMISER, OTHER = (
    Stage("step", name) for name in ("transfer", "forward", "backward", "optimiser", "checks and the rest")
)


class Clock:
    """A stage's time leaves out that of the stages inside it."""

    def __init__(self, device: torch.device) -> None:
        self.seconds: dict[Stage, float] = {}
        # Name the stages in torch.profiler's trace, and let the GPU run ahead as it does in training.
        self.is_tracing = False
        self._device = device
        self._inner = 0.0

    def run(self, stage: Stage, function: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
        outer, self._inner = self._inner, 0.0
        began = time.perf_counter()
        try:
            with torch.profiler.record_function(stage.name) if self.is_tracing else nullcontext():
                return function(*args, **named)
        finally:
            if stage.kind == "step" and not self.is_tracing:
                wait_for(self._device)
            spent = time.perf_counter() - began
            self.seconds[stage] = self.seconds.get(stage, 0.0) + spent - self._inner
            self._inner = outer + spent


class _Timed:
    """Stands in for a callable, which a dataset may also look at."""

    def __init__(self, clock: Clock, stage: Stage, function: Any) -> None:
        self._run, self._function = partial(clock.run, stage, function), function

    def __call__(self, *args: Any, **named: Any) -> Any:
        return self._run(*args, **named)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_function"), name)

    __class__ = property(lambda self: type(self._function))

    def __bool__(self) -> bool:
        return bool(self._function)

    def __len__(self) -> int:
        return len(self._function)

    def __getitem__(self, key: Any) -> Any:
        return self._function[key]


@contextmanager
def timing(workload: Workload, split: Any, clock: Clock) -> Iterator[None]:
    """`split` is the dataset of a loader that has no workers."""
    with ExitStack() as undo:
        wrapper = _Wrapper(clock, undo)
        wrapper.step(workload)
        if isinstance(split.dataset, Samples):
            wrapper.built_in(split.dataset)
        else:
            wrapper.own(split.dataset)
        wrapper.attribute(shards, "collated", COLLATION)
        yield


class _Wrapper:
    def __init__(self, clock: Clock, undo: ExitStack) -> None:
        self._clock, self._undo = clock, undo
        self._names = Counter[str]()

    def attribute(self, holder: Any, name: str, stage: Stage, function: Any = None) -> None:
        """Through the __dict__, which a frozen dataclass and a module have too."""
        own = vars(holder)
        self._undo.callback(*((own.__setitem__, name, own[name]) if name in own else (own.pop, name)))
        own[name] = _Timed(self._clock, stage, function or getattr(holder, name))

    def _item(self, listed: Any, number: int, name: str) -> None:
        self._undo.callback(listed.__setitem__, number, listed[number])
        listed[number] = _Timed(self._clock, self._transform(name), listed[number])

    def _transform(self, name: str) -> Stage:
        self._names[name] += 1
        return Stage("transform", name if self._names[name] == 1 else f"{name} ({self._names[name]})")

    def step(self, workload: Workload) -> None:
        own = workload.loop.stepper
        self.attribute(stepper, "move", TRANSFER)
        self.attribute(feed, "ferried", TRANSFER)
        self.attribute(torch.autograd, "backward", BACKWARD)
        # What is left of these two, once the stages inside them are taken out.
        self.attribute(own, "_take", FORWARD if hasattr(workload.loop.run.task, "step") else OPTIMISER)
        self.attribute(own, "_accumulate", FORWARD)
        self.attribute(own.updater, "apply", OPTIMISER)
        self.attribute(own.updater, "check", OTHER)
        self.attribute(own.updater, "_inspect", OTHER)

    def built_in(self, samples: Samples) -> None:
        assert samples.augmentation
        settings, files = samples.augmentation.settings, samples.inputs
        if isinstance(files, ImageFiles):
            self.attribute(files, "held", READING, partial(_content, files, files.held))
            # The clock follows one thread.
            self.attribute(samples, "_threads", COLLATION, lambda: 1)
            self.attribute(samples, "_part", READING if samples.decoded else DECODING)
            self.attribute(samples, "_finished", COLLATION)
            self.attribute(samples.preprocessing, "cropped", Stage("transform", "resized_crop"))
            self.attribute(samples.preprocessing, "normalise_into", Stage("transform", "normalisation"))
        if samples.decoded:
            self.attribute(samples.decoded, "image", READING)
        self.attribute(samples, "_image", DECODING if isinstance(files, ImageFiles) else READING)
        is_sliced = isinstance(files, ArrayStore) and samples.is_quick
        self.attribute(samples, "_stored", READING if is_sliced else COLLATION)
        mixing = " and ".join(name for name in ("mixup", "cutmix") if getattr(settings, name))
        blanking = " and ".join(name for name in ("erasing", "cutout") if getattr(settings, name))
        for holder, function, name in (
            (samples.preprocessing, "resized", "resized_crop" if settings.resized_crop else "resizing"),
            (samples.augmentation, "pixels", settings.color and "color"),
            (augment, "_flip", "flip"),
            (augmentation, "augment", settings.shift and "shift"),
            (samples.preprocessing, "normalised", "normalisation"),
            (samples.augmentation, "blanked", blanking),
            (shards, "mixed", mixing),
        ):
            if name:
                self.attribute(holder, function, self._transform(name))
        for number, listed in enumerate(settings.transforms):
            self._item(samples.augmentation.transforms, number, listed.name.rpartition(":")[2])

    def own(self, dataset: Any) -> None:
        """Every Compose that its code can reach, and the callables that it, or a dataset in it, holds."""
        for value in _reachable(dataset):
            if _is_compose(value) and isinstance(value.transforms, list):
                self._members(value.transforms)
            elif (value is dataset or _is_dataset(value)) and hasattr(value, "__dict__"):
                for name, held in list(vars(value).items()):
                    if type(held) is list and len(held) <= LONG:
                        self._members(held)
                    # That of torchvision's folders opens the file.
                    elif _is_transform(held) and name != "loader":
                        self.attribute(value, name, self._transform(_name_of(held, name)))

    def _members(self, listed: list[Any]) -> None:
        for number, member in enumerate(listed):
            if _is_transform(member):
                self._item(listed, number, _name_of(member, f"lambda at place {number + 1}"))


def _content(files: ImageFiles, held: Callable[[int], bytes | None], row: int) -> bytes | None:
    """The whole file at once, so that the disk's time is told from the decoder's."""
    with suppress(OSError):
        return held(row) or files.path(row).read_bytes()
    return None


def _reachable(root: Any) -> list[Any]:
    found, waiting = {id(root): root}, deque([root])
    while waiting and len(found) < MOST_PARTS:
        value = waiting.popleft()
        for _, part in parts_of(value) if entry_count(value) <= LONG else ():
            if id(part) not in found:
                found[id(part)] = part
                waiting.append(part)
    return list(found.values())


def _is_compose(value: Any) -> bool:
    """By name, as importing torchvision takes seconds."""
    return any(
        k.__name__ == "Compose" and k.__module__.startswith("torchvision.") for k in type(value).__mro__
    )


def _is_dataset(value: Any) -> bool:
    kind = type(value)
    is_indexed = hasattr(kind, "__getitem__") and hasattr(kind, "__len__")
    return issubclass(kind, Dataset) or (is_indexed and not issubclass(kind, (type, nn.Module, *CONTAINERS)))


def _is_transform(value: Any) -> bool:
    # torchvision's StandardTransform holds what its dataset holds too.
    is_other = isinstance(value, type | _Timed) or type(value).__name__ == "StandardTransform"
    return callable(value) and not (is_other or _is_compose(value) or _is_dataset(value))


def _name_of(function: Any, otherwise: str) -> str:
    if isinstance(function, partial):
        return _name_of(function.func, otherwise)
    name = getattr(function, "__name__", type(function).__name__)
    return otherwise if name == "<lambda>" else str(name)
