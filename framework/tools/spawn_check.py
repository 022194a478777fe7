"""Compares batches from a spawned worker, as Windows starts them, with the main process's."""

import re
import sys
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import partial
from itertools import islice
from pathlib import PurePath, PureWindowsPath
from types import FunctionType, ModuleType
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.data import Dataset, Subset

from framework.config.fields import KeyPath
from framework.config.imports import import_callable, instantiate, signature_of
from framework.config.load import locate_setting_errors
from framework.config.schema import Config, DataConfig
from framework.data.dataset import Examples
from framework.data.download import DownloadError
from framework.data.source import DataSplits
from framework.data.sources.cifar import CIFAR
from framework.host.errors import InputError, describe_error, is_users_file
from framework.host.files import is_foreign, why_windows_refuses
from framework.loader.dataloader import PlatformAgnosticDataLoader
from framework.loader.pickling import LoaderJob, explain_unpicklable
from framework.loader.rng import derive_seed, seed_global_rng
from framework.loader.shared_memory import deserialize, serialize
from framework.loader.tree import LONG, PLAIN, Child, batch_differences, children_of, entry_count
from framework.loader.workers import WorkerManager, WorkerOptions
from framework.runs.build import collate_of, loader_arguments, source_of
from framework.tasks.base import build_task
from framework.tools.windows_check import Findings, Root, listed

_SKIPPED = "Workers and batches were not tried"

MOST_DEPTH = 4
MOST_CHARACTERS = 60
MOST_SEARCHED = 100_000
_IMPORTED = "imported"

# For a batch, once the worker has started.
MOST_SECONDS = 120.0

SAMPLES = 256
MOST_BATCHES = 8
MOST_SHOWN = 3
_AFRESH = "A spawned worker imports every module afresh, and is sent only globals that are small and plain."
_OTHER_CAUSES = "Other causes: get_worker_info(), hash() or the order of a set of strings, and __getstate__."
_CURE = "Keep what the dataset reads in its own attributes, which workers are sent."


def open_offline(config: Config, root: Root, findings: Findings) -> DataSplits | None:
    """None, with a note, if the data is not here."""
    data = config.data
    may_be_absent = root.is_elsewhere and _reads_root(data)
    # A download that fails would still make the folder, and a user's source might make one named D:.
    is_hopeless = not root.exists and (
        data.source in CIFAR or (may_be_absent and bool(PureWindowsPath(root.here).drive))
    )
    try:
        source = None if is_hopeless else _open(config, root)
    except Exception as error:
        if not (may_be_absent or (data.source in CIFAR and isinstance(error.__context__, DownloadError))):
            raise
        source = None
    if source is None and may_be_absent:
        places = " or ".join(dict.fromkeys([root.on_windows, root.here]))
        cure = "To try them, add training.platform_settings.windows.data_root=FOLDER, with some of the data."
        findings.notes.append(f"{_SKIPPED}: this machine has no {places}. {cure}")
    elif source is None:
        cure = "`crosstrain train` downloads it."
        findings.notes.append(f"{_SKIPPED}: {CIFAR[data.source].title} is not in {root.here}. {cure}")
    elif root.here != root.on_windows or root.is_elsewhere:
        stand_in = f"the data in {root.here}" if root.exists else "its own data"
        findings.notes.append(f"This machine has no {root.on_windows}, so {stand_in} stands in.")
    return source


def _open(config: Config, root: Root) -> DataSplits:
    data = config.data
    cache = (
        None
        if data.cache_dir and (is_foreign(data.cache_dir) or why_windows_refuses(data.cache_dir))
        else data.cache_dir
    )
    offline = config.model_copy(deep=True)
    offline.data = data.model_copy(update={"mirrors": [], "cache_dir": cache})
    offline.training.platform_settings.here.data_root = None if root.here == data.root else root.here
    return source_of(offline)


def _reads_root(data: DataConfig) -> bool:
    if ":" not in data.source:
        return data.source != "digits"
    signature = signature_of(import_callable("data.source", data.source))
    return bool(signature and "root" in signature.parameters and "root" not in data.args)


def users_globals() -> dict[str, str]:
    """Each value as short text, by a name such as `settings.SCALE` or `settings.ARGS.size`."""
    found = {}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        # A script's globals go to workers with its code.
        if isinstance(file, str) and is_users_file(file) and name not in ("__main__", "__mp_main__"):
            found[f"{name}:"] = _IMPORTED
            for label, value in list(vars(module).items()):
                if not label.startswith("__"):
                    found.update(_values(f"{name}:{label}", value, name, MOST_DEPTH))
    return found


class SharedWorker:
    def __init__(self) -> None:
        self._crew = _StrictCrew()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._crew.pool.stop(at_once=True)

    def load(self, arguments: Mapping[str, Any], count: int) -> list[Any]:
        """As `load_here`, in the worker."""
        spawned = {"num_workers": 1, "multiprocessing_context": "spawn", "prefetch_factor": 1}
        loader = _Borrower(self._crew, {**arguments, **spawned, "timeout": MOST_SECONDS})
        try:
            batches = _first(loader, count)
        except UnfitError:
            self._crew.pool.stop(at_once=True)
            self._crew = _StrictCrew()
            raise
        if not loader.stats.workers:
            raise NoWorkerError
        return batches


def globals_in(worker: SharedWorker) -> dict[str, str]:
    found: dict[str, str] = worker.load({"dataset": _Probe(), "batch_size": None, "seed": 0}, 1)[0]
    return found


class _Probe(Dataset[dict[str, str]]):
    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> dict[str, str]:
        return users_globals()


def changed_globals(before: dict[str, str], there: dict[str, str], roots: list[Child]) -> dict[str, bool]:
    """A line for each, and whether the code under `roots` mentions it.

    `before` is from before this process loaded: what loading changes, such as a cache, is no cause.
    """
    here, changed = users_globals(), {}
    for path, value in here.items():
        module, _, name = path.partition(":")
        if f"{module}:" in there and before.get(path) == value != there.get(path):
            other = there.get(path, "not set")
            changed[f"{module}.{name} is {value} here and {other} in the worker."] = re.split(r"\W", name)[0]
    read = _names_read(roots) if changed else set()
    return {line: name in read for line, name in changed.items()}


def _names_read(roots: list[Child]) -> set[str]:
    """The globals and classes that the dataset's code mentions."""
    waiting, seen, names = deque(value for _, value in roots), dict[int, Any](), set[str]()
    while waiting and len(seen) < MOST_SEARCHED:
        value = waiting.popleft()
        if id(value) not in seen and entry_count(value) <= LONG:
            seen[id(value)] = value
            names.update([value.__name__] if issubclass(type(value), type) else ())
            for label, part in children_of(value):
                names.update(re.findall(r"\w+", label) if "<global" in label else ())
                waiting.extend([part] * (type(part) not in PLAIN))
    return names


def _values(path: str, value: Any, module: str, depth: int) -> Iterator[tuple[str, str]]:
    kind = type(value)
    if kind in PLAIN or issubclass(kind, PurePath | Enum | np.generic):
        yield path, _short(repr(value))
    elif issubclass(kind, Tensor | np.ndarray):
        yield path, _short(" ".join(repr(value).split()))
    elif kind in (list, tuple, set, frozenset) and all(type(entry) in PLAIN for entry in value):
        # The order of a set differs between processes, and is no change.
        yield path, _short(repr(value if kind in (list, tuple) else sorted(value, key=repr)))
    elif kind is FunctionType:
        yield path, f"the function {value.__qualname__}"
    elif entry_count(value) > LONG:
        yield path, f"a {kind.__name__} of {entry_count(value):,} entries"
    elif depth and not (issubclass(kind, type) and value.__module__ != module):
        yield path, f"a {kind.__name__}"
        for label, part in children_of(value):
            if label and not label.startswith(".__"):
                yield from _values(path + label, part, module, depth - 1)


def _short(text: str) -> str:
    if len(text) <= MOST_CHARACTERS:
        return text
    return f"{text[:MOST_CHARACTERS]}... (checksum {xxhash.xxh32_hexdigest(text.encode(errors='replace'))})"


class UnfitError(Exception):
    """The reason for which a run would go on with no workers."""


class NoWorkerError(Exception):
    """This machine can't spare one, or has a debugger attached. The loader has said which."""


def load_here(arguments: Mapping[str, Any], count: int) -> list[Any]:
    """The first `count` batches of the first epoch, from a loader with these arguments."""
    return _first(PlatformAgnosticDataLoader(**{**arguments, "num_workers": 0}), count)


def _first(loader: PlatformAgnosticDataLoader[Any], count: int) -> list[Any]:
    loader.set_epoch(0)
    return [_copy(batch) for batch in islice(loader, count)]


def _copy(batch: Any) -> Any:
    """As if from a worker. A collate function may fill the same buffer again."""
    try:
        return deserialize([bytearray(piece) for piece in serialize(batch)])
    except Exception:  # the worker reports it
        return batch


class _StrictCrew(WorkerManager):
    def give_up(self, reason: str) -> None:
        raise UnfitError(reason)

    def _take_snapshot(self, shift: WorkerOptions, job: LoaderJob) -> bool:
        is_taken = super()._take_snapshot(shift, job)
        # The rehearsal compares the batches itself, and names the cause.
        self.doubt = ""
        return is_taken


class _Borrower(PlatformAgnosticDataLoader[Any]):
    """To the crew, another loader's dataset is one that has changed between epochs, and is sent again."""

    def __init__(self, crew: WorkerManager, arguments: Mapping[str, Any]) -> None:
        super().__init__(**arguments)
        self._crew = crew


class Problem(NamedTuple):
    # A "worker" problem is a fault only if Windows would use workers.
    kind: Literal["fault", "worker", "note"]
    message: str


class SplitTrial:
    def __init__(self, config: Config, source: DataSplits, split: str) -> None:
        self.split = split
        self.reached_worker = False
        self._arguments = loader_arguments(config, source, split, cuda=False)
        training = config.training
        self._count = min(MOST_BATCHES, -(-SAMPLES * training.accumulation_steps // training.batch_size))
        dataset = source.splits[split]
        # The user did not write the Subset that data.val_fraction adds.
        own = dataset.dataset if type(dataset) is Subset and config.data.val_fraction else dataset
        self._roots = [("dataset", own), ("collate", self._arguments["dataset"].collate)]
        self._unsendable: str | None = None
        self._there: list[Any] | BaseException = []

    def load_in(self, worker: SharedWorker) -> None:
        self._unsendable = explain_unpicklable(self._roots)
        if not self._unsendable:
            self._there = self._batches(worker.load)
            self.reached_worker = not isinstance(self._there, NoWorkerError)

    def _batches(self, load: Callable[..., list[Any]]) -> list[Any] | BaseException:
        try:
            return [part.batch for part in load(self._arguments, self._count)]
        except (Exception, SystemExit) as error:
            return error

    def judge(self, worker: SharedWorker) -> Iterator[Problem]:
        before = users_globals()
        here, there = self._batches(load_here), self._there
        cause = partial(self._cause, worker, before)
        if self._unsendable:
            head = "can't be sent to workers, so it would load in the main process alone:"
            yield Problem("worker", _indented(head, self._unsendable))
        if isinstance(here, BaseException):
            yield Problem("fault", _indented("loading fails here too, with no workers:", _told(here)))
        elif isinstance(there, NoWorkerError):
            yield Problem("note", "no worker could be had here, so batches were not compared.")
        elif isinstance(there, UnfitError):
            cure = (
                "Give tensors, arrays and plain values."
                if "batch" in str(there).partition("(")[0]
                else "Look at its __setstate__, and at what its module does on import."
            )
            # The worker sends the batch together with its share of the global one.
            reason = str(there).replace(": batch[0]", ": batch", 1)
            yield Problem("worker", f"it would load in the main process alone, as {reason}. {cure}")
        elif isinstance(there, BaseException):
            yield Problem(
                "worker", _indented("loading fails only in a spawned worker:", _told(there), cause())
            )
        elif self.reached_worker and (found := batch_differences(here, there)):
            unsteady = self._unsteady(worker, here, there) & found.keys()
            if steady := [f"{place} {how}" for place, how in found.items() if place not in unsteady]:
                head = "a spawned worker's batches differ from the main process's:"
                yield Problem("worker", _indented(head, *_few(steady), cause()))
            if unsteady:
                problem = f"{listed(_few(sorted(unsteady)))} changes each time it is loaded, on any system"
                cure = "Look for the time, os.urandom, an unseeded generator, or state kept between samples."
                yield Problem("note", f"{problem}, so no run can be repeated. {cure}")

    def _unsteady(self, worker: SharedWorker, here: list[Any], there: list[Any]) -> set[str]:
        """The worker goes again too: a clock in whole seconds may tick between the two, and not again."""
        places: set[str] = set()
        for first, load in (there, worker.load), (here, load_here):
            # Loading here may have opened something in the dataset.
            if (load is load_here or not explain_unpicklable(self._roots)) and isinstance(
                again := self._batches(load), list
            ):
                places.update(batch_differences(first, again))
        return places

    def _cause(self, worker: SharedWorker, before: dict[str, str]) -> str:
        changed: dict[str, bool] = {}
        with suppress(Exception):  # the finding stands without its cause
            changed = changed_globals(before, globals_in(worker), self._roots)
        if read := [line for line, is_read in changed.items() if is_read]:
            return "\n".join([*_few(read), _AFRESH, _CURE])
        unread = [f"Perhaps unrelated: {line}" for line in changed]
        return "\n".join([_AFRESH, _OTHER_CAUSES, *_few(unread), _CURE])


def _told(error: BaseException) -> str:
    """A traceback helps only if it reaches the user's code. That of a worker's death does not."""
    frames = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, InputError) or any(map(is_users_file, frames)):
        return describe_error(error)
    return "".join(traceback.format_exception_only(error)).rstrip()


def _few(lines: list[str]) -> list[str]:
    return lines[:MOST_SHOWN] + [f"({len(lines) - MOST_SHOWN:,} more)"] * (len(lines) > MOST_SHOWN)


def _indented(*blocks: str) -> str:
    return "\n".join(blocks).replace("\n", "\n  ")


def try_batches(config: Config, root: Root, absent: Sequence[KeyPath], findings: Findings) -> None:
    """`absent` are the settings that name something which this machine lacks."""
    attempt = partial(_attempt, config, findings)
    source = attempt("Opening the data", partial(open_offline, config, root, findings))
    if source is None:
        return
    with SharedWorker() as worker:
        trials = attempt("Making the loaders", lambda: [SplitTrial(config, source, s) for s in source.splits])
        if trials is None:
            return
        for part, make in _parts(config, source).items():
            if not any(missing[: len(part)] == part for missing in absent):
                attempt(f"Building the {part[0]}", make)
        # Workers first: loading here may change the dataset, or open a file in it, as no real run would.
        for trial in trials:
            trial.load_in(worker)
        problems = defaultdict[Problem, list[str]](list)
        for trial in trials:
            for problem in trial.judge(worker):
                problems[problem].append(trial.split)
    _report(config, problems, findings)
    if tried := [trial.split for trial in trials if trial.reached_worker]:
        findings.tried.append(f"a spawned worker on the first batches of {'/'.join(tried)}")


def _report(config: Config, problems: dict[Problem, list[str]], findings: Findings) -> None:
    has_workers = config.training.platform_settings.windows.num_workers != 0
    for (kind, message), splits in problems.items():
        line = f"{listed(splits)}: {message}"
        if kind == "worker" and not has_workers:
            findings.notes.append(f"Windows is set to use no workers. If it did, on {line}")
        else:
            (findings.notes if kind == "note" else findings.faults).append(line)


def _attempt(config: Config, findings: Findings, what: str, step: Callable[[], Any]) -> Any:
    try:
        with locate_setting_errors(config):
            return step()
    except InputError as error:
        findings.faults.append(str(error))
    except (Exception, SystemExit) as error:
        findings.faults.append(f"{what} fails on this system too:\n{describe_error(error)}")
    return None


def _parts(config: Config, source: DataSplits) -> dict[KeyPath, Callable[[], Any]]:
    """What a run builds before it loads, in its order. Any of these may change what the dataset reads."""
    parts: dict[KeyPath, Callable[[], Any]] = {
        ("model",): partial(_build_model, config, source),
        ("task",): partial(build_task, config.task, torch.device("cpu")),
    }
    for number, callback in enumerate(config.callbacks):
        parts["callbacks", number] = partial(instantiate, f"callbacks.{number}", callback.name, callback.args)
    return parts


def _build_model(config: Config, source: DataSplits) -> None:
    seed_global_rng(derive_seed(config.seed, "globals"))
    torch.manual_seed(config.seed)
    if ":" in config.model.name:
        instantiate("model", config.model.name, config.model.args)
        return
    # A built-in model may download weights, and touches the user's code only to read a sample, which can
    # leave a file open in the dataset. If that fails, so will the batches.
    with suppress(Exception):
        Examples(source.splits, collate_of(config), config.seed).inputs(1)
