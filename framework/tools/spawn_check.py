"""`check --as windows`: loads batches in a spawned worker, as Windows would, and compares them with our own.

Where they differ, it looks for the cause among the module globals of the user's code.
"""

import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from enum import Enum
from functools import partial
from itertools import islice
from pathlib import PurePath, PureWindowsPath
from types import FunctionType, ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.data import Dataset, Subset

from framework.config.fields import KeyPath, dotted
from framework.config.imports import import_callable, instantiate, signature_of
from framework.config.load import locate_setting_errors
from framework.config.schema import SOURCES, Config, DataConfig
from framework.data.dataset import Examples
from framework.data.download import DownloadError
from framework.data.source import DataSplits
from framework.data.sources.cifar import CIFAR
from framework.host.errors import InputError, describe_error, is_users_file
from framework.host.files import is_foreign, why_windows_refuses
from framework.loader.dataloader import PlatformAgnosticDataLoader
from framework.loader.pickling import LoaderJob, deserialize, serialize
from framework.loader.pool import WorkerRefusal
from framework.loader.rng import derive_seed, seed_global_rng
from framework.loader.tree import (
    MAX_STRUCTURE_ENTRIES,
    PLAIN_TYPES,
    Child,
    batch_differences,
    children_of,
    entry_count,
    globals_read_by,
    walk,
)
from framework.loader.unpicklable import explain_unpicklable
from framework.loader.workers import WorkerManager, WorkerOptions
from framework.runs.auto_task import with_task
from framework.runs.loaders import collate_of, loader_arguments, source_of
from framework.tasks.base import build_task
from framework.tools.windows_check import Findings, Root, WindowsFindings, choose_root, join_words

# How much of each split is compared.
_SAMPLES = 256
_MAX_BATCHES = 8
# In seconds, once the worker has started.
_BATCH_TIMEOUT = 120.0

# Limits on the search for globals that differ in the worker, and on what is shown of them.
_MAX_DEPTH = 4
_MAX_SEARCHED = 100_000
_MAX_CHARACTERS = 60
_MAX_SHOWN = 3

_SKIPPED = "Workers and batches were not tried"
_CAUSE = "A spawned worker imports every module afresh, and is sent only globals that are small and plain."
_OTHER_CAUSES = "Other causes: get_worker_info(), hash() or the order of a set of strings, and __getstate__."
_HINT = "Keep what the dataset reads in its own attributes, which workers are sent."


def check_workers(config: Config, findings: WindowsFindings) -> None:
    """Add to `findings` what would go wrong in spawned workers."""
    if needed := next((key for key in findings.absent if key[0] == "data"), None):
        findings.notes.append(f"{_SKIPPED}: they need {dotted(needed)}.")
        return
    source, checks = None, []
    with _reporting_errors(config, findings, "Opening the data"):
        source = _open_offline(config, choose_root(config), findings)
    if source is None:
        return
    with closing(SharedWorker()) as worker:
        with _reporting_errors(config, findings, "Making the loaders"):
            checks = [_SplitCheck(config, source, split, worker) for split in source.splits]
        if not checks:
            return
        for part, build in _build_steps(config, source).items():
            if not any(key[: len(part)] == part for key in findings.absent):
                with _reporting_errors(config, findings, f"Building the {part[0]}"):
                    build()
        # Workers first: loading here may change the dataset, or open a file in it, as no real run would.
        for check in checks:
            check.load_in_worker()
        problems = defaultdict[_Problem, list[str]](list)
        for check in checks:
            for problem in check.compare():
                problems[problem].append(check.split)
    for (kind, message), splits in problems.items():
        line = f"{join_words(splits)}: {message}"
        if kind == "worker" and config.training.platform_settings.windows.num_workers == 0:
            findings.notes.append(f"Windows is set to use no workers. If it did, on {line}")
        else:
            (findings.notes if kind == "note" else findings.errors).append(line)
    if tried := [check.split for check in checks if check.reached_worker]:
        findings.tried.append(f"a spawned worker on the first batches of {'/'.join(tried)}")


@contextmanager
def _reporting_errors(config: Config, findings: Findings, what: str) -> Iterator[None]:
    """Catch the block's error, and add it to `findings`."""
    try:
        with locate_setting_errors(config):
            yield
    except InputError as error:
        findings.errors.append(str(error))
    except (Exception, SystemExit) as error:
        findings.errors.append(f"{what} fails on this system too:\n{describe_error(error)}")


def _open_offline(config: Config, root: Root, findings: Findings) -> DataSplits | None:
    """Open the data without downloading it. None, with a note, if it is not on this machine."""
    data = config.data
    may_be_absent = root.is_elsewhere and _reads_root(data)
    # A download that fails would still make the folder, and a user's source might make one named D:.
    skip = not root.exists and (
        data.source in CIFAR or (may_be_absent and bool(PureWindowsPath(root.here).drive))
    )
    try:
        source = None if skip else _open(config, root)
    except Exception as error:
        if not (may_be_absent or (data.source in CIFAR and isinstance(error.__context__, DownloadError))):
            raise
        source = None
    if source is None and may_be_absent:
        places = " or ".join(dict.fromkeys([root.on_windows, root.here]))
        hint = "To try them, add training.platform_settings.windows.data_root=FOLDER, with some of the data."
        findings.notes.append(f"{_SKIPPED}: this machine has no {places}. {hint}")
    elif source is None:
        hint = "`crosstrain train` downloads it."
        findings.notes.append(f"{_SKIPPED}: {CIFAR[data.source].title} is not in {root.here}. {hint}")
    elif root.here != root.on_windows or root.is_elsewhere:
        stand_in = f"the data in {root.here}" if root.exists else "its own data"
        findings.notes.append(f"This machine has no {root.on_windows}, so {stand_in} stands in.")
    return source


def _open(config: Config, root: Root) -> DataSplits:
    data = config.data
    cache = data.cache_dir
    if cache and (is_foreign(cache) or why_windows_refuses(cache)):
        cache = None
    offline = config.model_copy(deep=True)
    offline.data = data.model_copy(update={"mirrors": [], "cache_dir": cache})
    offline.training.platform_settings.here.data_root = None if root.here == data.root else root.here
    return source_of(with_task(offline))


def _reads_root(data: DataConfig) -> bool:
    if not data.is_callable:
        return data.source not in SOURCES or SOURCES[data.source].reads_root
    signature = signature_of(import_callable("data.source", data.source))
    return bool(signature and "root" in signature.parameters and "root" not in data.args)


def _build_steps(config: Config, source: DataSplits) -> dict[KeyPath, Callable[[], Any]]:
    """What a run builds before it loads data, in order. Any of these may change what the dataset reads."""
    task = with_task(config, source.facts.get("label_kind")).task
    parts: dict[KeyPath, Callable[[], Any]] = {
        ("model",): partial(_build_model, config, source),
        ("task",): partial(build_task, task, torch.device("cpu")),
    }
    for number, callback in enumerate(config.callbacks):
        parts["callbacks", number] = partial(instantiate, f"callbacks.{number}", callback.name, callback.args)
    return parts


def _build_model(config: Config, source: DataSplits) -> None:
    seed_global_rng(derive_seed(config.seed, "globals"))
    torch.manual_seed(config.seed)
    if config.model.is_callable:
        instantiate("model", config.model.name, config.model.args)
        return
    # A built-in model may download weights, and touches the user's code only to read a sample, which can
    # leave a file open in the dataset. If that fails, so will the batches.
    with suppress(Exception):
        Examples(source.splits, collate_of(config), config.seed).inputs(1)


class _WorkerRefusedError(Exception):
    """Holds the WorkerRefusal for which a real run would go on without workers."""


class _NoWorkerError(Exception):
    """This machine lacks the memory for a worker, or has a debugger attached. The loader has logged which."""


class SharedWorker:
    """One spawned worker for all loaders, since starting one takes seconds."""

    def __init__(self) -> None:
        self._manager = _StrictManager()

    def close(self) -> None:
        self._manager.pool.stop(at_once=True)

    def load(self, arguments: Mapping[str, Any], count: int) -> list[Any]:
        """As `_load_here`, but in the worker."""
        spawned = {"num_workers": 1, "multiprocessing_context": "spawn", "prefetch_factor": 1}
        loader = PlatformAgnosticDataLoader(**{**arguments, **spawned, "timeout": _BATCH_TIMEOUT})
        # The manager sends its worker this dataset as if it had changed between epochs.
        loader._manager = self._manager
        try:
            batches = _first_batches(loader, count)
        except _WorkerRefusedError:
            self.close()
            self._manager = _StrictManager()
            raise
        if not loader.stats.workers:
            raise _NoWorkerError
        return batches


class _StrictManager(WorkerManager):
    """Raises where a loader would fall back to the main process."""

    def disable_workers(self, refusal: WorkerRefusal) -> None:
        raise _WorkerRefusedError(refusal)

    def _take_snapshot(self, options: WorkerOptions, job: LoaderJob) -> bool:
        is_taken = super()._take_snapshot(options, job)
        # This check compares the batches itself, and names the cause.
        self.mismatch_risk = ""
        return is_taken


def _load_here(arguments: Mapping[str, Any], count: int) -> list[Any]:
    """The first `count` batches of the first epoch, from a loader with these arguments."""
    return _first_batches(PlatformAgnosticDataLoader(**{**arguments, "num_workers": 0}), count)


def _first_batches(loader: PlatformAgnosticDataLoader[Any], count: int) -> list[Any]:
    loader.set_epoch(0)
    return [_copy(batch) for batch in islice(loader, count)]


def _copy(batch: Any) -> Any:
    """Copy a batch as if it came from a worker, since a collate function may reuse its buffer."""
    try:
        return deserialize([bytearray(piece) for piece in serialize(batch)])
    except Exception:  # the worker reports it
        return batch


class _Problem(NamedTuple):
    # A "worker" problem is an error only if Windows would use workers.
    kind: Literal["error", "worker", "note"]
    message: str


class _SplitCheck:
    """Loads one split's first batches in the worker and in this process, and compares them."""

    def __init__(self, config: Config, source: DataSplits, split: str, worker: SharedWorker) -> None:
        self.split, self._worker = split, worker
        self.reached_worker = False
        self._arguments = loader_arguments(config, source, split, cuda=False)
        training = config.training
        self._count = min(_MAX_BATCHES, -(-_SAMPLES * training.accumulation_steps // training.batch_size))
        dataset = source.splits[split]
        # The user did not write the Subset that data.val_fraction or data.folds adds.
        is_drawn = config.data.val_fraction or config.data.folds
        own = dataset.dataset if type(dataset) is Subset and is_drawn else dataset
        self._roots = [("dataset", own), ("collate", self._arguments["dataset"].collate)]
        self._unpicklable: str | None = None
        self._there: list[Any] | BaseException = []

    def load_in_worker(self) -> None:
        self._unpicklable = explain_unpicklable(self._roots)
        if not self._unpicklable:
            self._there = self._batches(self._worker.load)
            self.reached_worker = not isinstance(self._there, _NoWorkerError)

    def _batches(self, load: Callable[..., list[Any]]) -> list[Any] | BaseException:
        try:
            return [part.batch for part in load(self._arguments, self._count)]
        except (Exception, SystemExit) as error:
            return error

    def compare(self) -> Iterator[_Problem]:
        before = _users_globals()
        here, there = self._batches(_load_here), self._there
        if self._unpicklable:
            head = "can't be sent to workers, so it would load in the main process alone:"
            yield _Problem("worker", _indented(head, self._unpicklable))
        if isinstance(here, BaseException):
            yield _Problem("error", _indented("loading fails here too, with no workers:", _describe(here)))
        elif isinstance(there, _NoWorkerError):
            yield _Problem("note", "no worker could be had here, so batches were not compared.")
        elif isinstance(there, _WorkerRefusedError):
            yield _Problem("worker", _describe_refusal(there.args[0]))
        elif isinstance(there, BaseException):
            head = "loading fails only in a spawned worker:"
            yield _Problem("worker", _indented(head, _describe(there), self._likely_cause(before)))
        elif self.reached_worker and (found := batch_differences(here, there)):
            unrepeatable = self._unrepeatable(here, there) & found.keys()
            if differences := [f"{place} {how}" for place, how in found.items() if place not in unrepeatable]:
                head = "a spawned worker's batches differ from the main process's:"
                cause = self._likely_cause(before)
                yield _Problem("worker", _indented(head, *_first_few(differences), cause))
            if unrepeatable:
                paths = join_words(sorted(unrepeatable), _MAX_SHOWN)
                problem = f"{paths} changes each time it is loaded, on any system"
                hint = "Look for the time, os.urandom, an unseeded generator, or state kept between samples."
                yield _Problem("note", f"{problem}, so no run can be repeated. {hint}")

    def _unrepeatable(self, here: list[Any], there: list[Any]) -> set[str]:
        """The paths that differ when loaded again. In the worker too, as a clock may tick only once."""
        places: set[str] = set()
        for first, load in (there, self._worker.load), (here, _load_here):
            # Loading here may have opened something in the dataset.
            can_load = load is _load_here or not explain_unpicklable(self._roots)
            if can_load and isinstance(again := self._batches(load), list):
                places.update(batch_differences(first, again))
        return places

    def _likely_cause(self, before: dict[str, str]) -> str:
        changed: dict[str, bool] = {}
        with suppress(Exception):  # the finding stands without its cause
            (there,) = self._worker.load({"dataset": _GlobalsProbe(), "batch_size": None, "seed": 0}, 1)
            changed = _changed_globals(before, there, self._roots)
        if read := [line for line, is_read in changed.items() if is_read]:
            return "\n".join([*_first_few(read), _CAUSE, _HINT])
        unread = [f"Perhaps unrelated: {line}" for line in changed]
        return "\n".join([_CAUSE, _OTHER_CAUSES, *_first_few(unread), _HINT])


def _describe(error: BaseException) -> str:
    """The error, with its traceback only if that reaches the user's code."""
    frames = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, InputError) or any(map(is_users_file, frames)):
        return describe_error(error)
    return "".join(traceback.format_exception_only(error)).rstrip()


def _describe_refusal(refusal: WorkerRefusal) -> str:
    if part := refusal.unpicklable:
        # The worker sends a MicroBatch, whose first field is what the user knows as the batch.
        path = part.path.replace("batch[0]", "batch", 1)
        refusal = refusal._replace(unpicklable=part._replace(path=path))
    hint = "Look at its __setstate__, and at what its module does on import."
    if refusal.is_about_batch:
        hint = "Give tensors, arrays and plain values."
    return f"it would load in the main process alone, as {refusal}. {hint}"


def _first_few(lines: list[str]) -> list[str]:
    return lines[:_MAX_SHOWN] + [f"({len(lines) - _MAX_SHOWN:,} more)"] * (len(lines) > _MAX_SHOWN)


def _indented(*blocks: str) -> str:
    return "\n".join(blocks).replace("\n", "\n  ")


class _GlobalsProbe(Dataset[dict[str, str]]):
    """A dataset whose one sample is the globals of the process that reads it."""

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> dict[str, str]:
        return _users_globals()


def _users_globals() -> dict[str, str]:
    """The globals of the user's modules as short text, by names such as `settings:ARGS.size`."""
    found = {}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        # A script's globals go to workers with its code.
        if isinstance(file, str) and is_users_file(file) and name not in ("__main__", "__mp_main__"):
            found[f"{name}:"] = "imported"
            for label, value in list(vars(module).items()):
                if not label.startswith("__"):
                    found.update(_describe_values(f"{name}:{label}", value, name, _MAX_DEPTH))
    return found


def _changed_globals(before: dict[str, str], there: dict[str, str], roots: list[Child]) -> dict[str, bool]:
    """A line for each global that differs in the worker, and whether the code under `roots` mentions it.

    `before` is from before this process loaded any batch: what loading changes, such as a cache, is no cause.
    """
    here, changed = _users_globals(), {}
    for path, value in here.items():
        module, _, name = path.partition(":")
        if f"{module}:" in there and before.get(path) == value != there.get(path):
            other = there.get(path, "not set")
            changed[f"{module}.{name} is {value} here and {other} in the worker."] = re.split(r"\W", name)[0]
    read = _names_read(roots) if changed else set()
    return {line: name in read for line, name in changed.items()}


def _names_read(roots: list[Child]) -> set[str]:
    """The globals and classes that the dataset's code mentions."""
    names: set[str] = set()
    for _, value in islice(walk(roots), _MAX_SEARCHED):
        names.update(name for _, _, name in globals_read_by(value))
        if issubclass(type(value), type):
            names.add(value.__name__)
    return names


def _describe_values(path: str, value: Any, module: str, depth: int) -> Iterator[tuple[str, str]]:
    kind = type(value)
    if kind in PLAIN_TYPES or issubclass(kind, PurePath | Enum | np.generic):
        yield path, _short(repr(value))
    elif issubclass(kind, Tensor | np.ndarray):
        yield path, _short(" ".join(repr(value).split()))
    elif kind in (list, tuple, set, frozenset) and all(type(entry) in PLAIN_TYPES for entry in value):
        # The order of a set differs between processes, and is no change.
        yield path, _short(repr(value if kind in (list, tuple) else sorted(value, key=repr)))
    elif kind is FunctionType:
        yield path, f"the function {value.__qualname__}"
    elif entry_count(value) > MAX_STRUCTURE_ENTRIES:
        yield path, f"a {kind.__name__} of {entry_count(value):,} entries"
    elif depth and not (issubclass(kind, type) and value.__module__ != module):
        yield path, f"a {kind.__name__}"
        for label, part in children_of(value):
            if label and not label.startswith(".__"):
                yield from _describe_values(path + label, part, module, depth - 1)


def _short(text: str) -> str:
    if len(text) <= _MAX_CHARACTERS:
        return text
    return f"{text[:_MAX_CHARACTERS]}... (checksum {xxhash.xxh32_hexdigest(text.encode(errors='replace'))})"
