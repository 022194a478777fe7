"""Opens a trained run: its settings, weights, code and model."""

import importlib
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from framework.config.edit import diff_settings, settings_of
from framework.config.fields import dotted
from framework.config.imports import file_of_module
from framework.config.load import callables_in, load_for_any_system, locate_setting_errors
from framework.config.schema import Config, MultilabelArgs
from framework.data.dataset import Collate, Examples, inputs_and_labels
from framework.data.splits import RecordedData
from framework.engine.devices import (
    IN_INFERENCE,
    choose_threads,
    explain_gpu_errors,
    move_to_device,
    seeded_on,
    select_device,
    torch_settings,
)
from framework.engine.precision import Precision, cast_weights, was_left_in_16_bits
from framework.engine.trainer import load_model
from framework.host.errors import InputError, ResumeError, is_users_file, short_error
from framework.host.files import host_path, is_foreign, latest_version, local_path
from framework.loader.rng import derive_seed, seeded
from framework.models.build import build_model
from framework.models.weights import STD
from framework.runs.build import collate_of, recorded_data, source_of
from framework.runs.provenance import INTERFACE, InputSpec, ModelSignature
from framework.runs.resume import Weights, chosen_weights
from framework.runs.run_dir import CONFIG, RECORD, SOURCE, RunFolder
from framework.runs.trust import RunsCode
from framework.tasks.base import build_task

log = logging.getLogger("crosstrain")
# Where provenance.py puts code from outside the working folder, under the name of a setting.
OUTSIDE = "_outside"
Parts = tuple[str, ...]

TRIED_SAMPLES, DRAWS = 3, 16
_OWN_CODE = "Export the weights with --format safetensors, and call the model from your own code."

MODEL_CODE = ("model.name",)
ALL_CODE = (*MODEL_CODE, "task.name", "data.source", "data.collate")


@dataclass(frozen=True)
class InferenceRequest:
    """What the three commands share."""

    run: str
    overrides: Sequence[str] = ()
    checkpoint: str | None = None
    trust: bool = False

    def sets(self, *keys: str) -> bool:
        """Whether an override names one of these settings, or something inside one."""
        given = [override.partition("=")[0].strip() for override in self.overrides]
        return any(f"{one}.".startswith(f"{key}.") for one in given for key in keys)


def folder_and_checkpoint(request: InferenceRequest) -> tuple[RunFolder, str | Path | None]:
    path = local_path(request.run)
    if os.path.isfile(path):  # noqa: PTH113 - never raises
        around = (RunFolder(one) for one in [*path.parents[:2], *path.resolve().parents[:2]])
        if (folder := next((one for one in around if one.record()), None)) is None:
            cure = "Name the run's folder, and pass a checkpoint that lies elsewhere with --checkpoint."
            raise InputError(f"{path}: is not in a run folder. {cure}")
        if path.suffix != ".pt":
            raise InputError(f"{path}: is not a checkpoint. Name its run folder: {folder.path}")
        if request.checkpoint:
            raise InputError(f"argument --checkpoint: {path} is a checkpoint already. Name only one.")
        return folder, path
    if RunFolder(path).record():
        return RunFolder(path), request.checkpoint
    is_folder = os.path.isdir(path)  # noqa: PTH112 - never raises
    near = [RunFolder(one.parent) for one in (path if is_folder else local_path("runs")).glob(f"*/{RECORD}")]
    latest = max(near, key=lambda one: one.last_used, default=None)
    cure = "Name a folder that `crosstrain train` wrote" + (f", such as {latest.path}" if latest else ".")
    problem = f"holds no {RECORD}, so it is not a run folder" if is_folder else "there is no such run"
    raise InputError(f"{request.run}: {problem}. {cure}")


def may_run_its_code(folder: RunFolder, request: InferenceRequest, keys: Sequence[str] | None = None) -> bool:
    """False if only the project's own code may run, and that is all it needs. `keys` are as in `allow`."""
    given = [override.partition("=")[0].strip() for override in request.overrides]
    return RunsCode(folder.path).allow(request.trust, keys, given)


def config_for(folder: RunFolder, record: dict[str, Any], request: InferenceRequest) -> Config:
    """The run's settings, for one process on this machine."""
    file = latest_version(folder.path / CONFIG)
    if not file.is_file():
        raise InputError(f"{file}: is missing. Restore it, or write it from the settings in {RECORD}.")
    config, missing = load_for_any_system(str(file), *request.overrides, of_a_run=True)
    if faults := [str(fault) for path, fault in missing.items() if request.sets(dotted(path))]:
        raise InputError("\n".join(faults))
    if fixed := next(filter(request.sets, ["data.image_size", "data.normalize"]), None):
        raise InputError(
            f"argument {fixed}: can't be changed, as the model gets the run's own preprocessing."
        )
    run, training = config.run, config.training
    if run.device != "cpu" and not request.sets("run.device"):
        run.device = "auto"
    if not request.sets("run.threads"):
        was, run.threads = run.threads, "auto"
        run.threads = min(int(was), choose_threads(run)) if was != "auto" else "auto"
    if not request.sets("training.accumulation_steps", "training.batch_size"):
        # What several GPUs held together may not fit on one.
        training.accumulation_steps *= record["starts"][-1]["platform"]["processes"]
    if request.sets("data.root"):
        training.platform_settings.here.data_root = None
        is_one_table = config.data.source == "table" and os.path.isfile(local_path(config.data.root))  # noqa: PTH113
        if is_one_table and not request.sets("data.args"):
            config.data.args.pop("file", None)
    if is_foreign(config.data.cache_dir or ""):
        config.data.cache_dir = None
    run.strategy = "ddp"
    return config


@dataclass(frozen=True)
class _Kept:
    """A setting's callable, whose file is in the run's copy."""

    key: str
    reference: str
    # In the copy: the folder that stands for the user's own, and the file from there.
    root: Parts
    file: Parts
    here: Path | None


@contextmanager
def finding_code(
    config: Config, folder: RunFolder, keys: Sequence[str], wants_own: bool, is_trusted: bool
) -> Iterator[None]:
    """Point the settings in `keys` at the code that was trained, or if `wants_own`, at any that is here."""
    copy = _latest_copy(folder)
    names = [file.relative_to(copy).parts for file in sorted(copy.glob("**/*.py"))]
    names = [name for name in names if name[0] != "framework"]
    kept = [found for key in keys if (found := _in_copy(key, _setting(config, key), names))]
    changed = sorted({name for one in kept for name in _changed(one, copy, names)})
    listed = ", ".join(changed[:3]) + ", ..." * (len(changed) > 3)
    wants_own |= not is_trusted
    if wants_own and changed:
        cure = " For the run's copy, pass --trust." * (not is_trusted)
        log.warning("Using your code as it is now. Since the run, this has changed: %s.%s", listed, cure)
    taken = [one for one in kept if one.here is None and is_trusted] if wants_own else kept
    if all(one.here for one in taken) and (wants_own or not changed):
        yield
        return
    if changed and not wants_own:
        cure = f"For the code as it is now, add {taken[0].key}={taken[0].reference}"
        log.warning(
            "Using the run's copy of your code, in %s, as this has changed: %s. %s", copy, listed, cure
        )
    else:
        log.warning("Using the run's copy of your code, in %s.", copy)
    # A copy of the copy: Python would write __pycache__ into the run, and workers would find its framework/.
    with tempfile.TemporaryDirectory(prefix="crosstrain-", ignore_cleanup_errors=True) as scratch:
        before = list(sys.path)
        try:
            for one in taken:
                _take(config, one, copy, names, host_path(scratch))
            importlib.invalidate_caches()
            yield
        finally:
            sys.path[:] = before
            _forget_modules_in(Path(scratch).name)


def _forget_modules_in(folder: str) -> None:
    for name, module in list(sys.modules.items()):
        with suppress(AttributeError):
            # getattr would set off a lazy import.
            if folder in repr(object.__getattribute__(module, "__dict__").get("__spec__")):
                del sys.modules[name]


def _setting(config: Config, key: str) -> str:
    section, name = key.split(".")
    return getattr(getattr(config, section), name) or ""


def _latest_copy(folder: RunFolder) -> Path:
    later = (folder.path / f"{SOURCE}-{start}" for start in range(folder.starts, 1, -1))
    return next(filter(os.path.isdir, later), folder.path / SOURCE)


def _in_copy(key: str, reference: str, names: list[Parts]) -> _Kept | None:
    """None for a built-in name, and for a module of an installed package."""
    place = reference.rpartition(":")[0]
    if not place:
        return None
    modules = place.split(".")
    paths: list[Parts] = [(*modules[:-1], f"{modules[-1]}.py"), (*modules, "__init__.py")]
    if is_file := place.endswith(".py"):
        paths = [PurePosixPath(place.replace("\\", "/")).parts]
    found: list[tuple[Parts, Parts]] = []
    for path in paths:
        for name in names:
            root, file = (name[:2], name[2:]) if name[0] == OUTSIDE else ((), name)
            # Outside, only the end of a path is kept. Inside, a module may lie under src/.
            if path[-len(file) :] == file if root else file[0 if is_file else -len(path) :] == path:
                found.append((root, file))
    if not found:
        return None
    label = key.removeprefix("data.").replace("source", "data").removesuffix(".name")
    root, file = min(found, key=lambda one: (one[0][1:] != (label,), bool(one[0]), len(one[1])))
    here = _file_here(place)
    # The end of an installed module's path, such as __init__.py, may be that of a file of the user's too.
    is_sure = root[1:] == (label,) or file in paths
    if here and not (is_file or is_sure or is_users_file(str(here))):
        return None
    return _Kept(key, reference, root, file, here)


def _file_here(place: str) -> Path | None:
    if place.endswith(".py"):
        return local_path(place).resolve() if os.path.isfile(local_path(place)) else None  # noqa: PTH113
    return file_of_module(place)


def _under(root: Parts, names: list[Parts]) -> list[Parts]:
    return [name[len(root) :] for name in names if (name[:2] == root if root else name[0] != OUTSIDE)]


def _changed(kept: _Kept, copy: Path, names: list[Parts]) -> Iterator[str]:
    if kept.here is None:
        return
    folders = kept.here.parents
    own = folders[min(len(kept.file), len(folders)) - 1]
    for name in _under(kept.root, names):
        if _text(own.joinpath(*name)) != _text(copy.joinpath(*kept.root, *name)):
            yield "/".join(name)


def _text(path: Path) -> bytes | None:
    try:
        return path.read_bytes().replace(b"\r\n", b"\n")
    except OSError:
        return None


def _take(config: Config, kept: _Kept, copy: Path, names: list[Parts], scratch: Path) -> None:
    place, _, name = kept.reference.rpartition(":")
    is_file, inside = place.endswith(".py"), _under(kept.root, names)
    top = target = scratch.joinpath(*kept.root or ["project"])
    if kept.root and ("__init__.py",) in inside:
        # The copy of a package lacks the package's own name.
        parts = PurePosixPath(place.replace("\\", "/")).parts[: -len(kept.file)] if is_file else ()
        target = top / (parts[-1] if parts else place.partition(".")[0] or "package")
    for file in inside:
        target.joinpath(*file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(copy.joinpath(*kept.root, *file), target.joinpath(*file))
    if is_file:
        section, key = kept.key.split(".")
        vars(getattr(config, section))[key] = f"{target.joinpath(*kept.file).as_posix()}:{name}"
    elif not kept.root:
        depth = place.count(".") + 1 + (kept.file[-1] == "__init__.py")
        sys.path.insert(0, str(top.joinpath(*kept.file[:-depth])))
    # First, or the project's own packages and neighbours would be imported in their place.
    sys.path.insert(0, str(top))
    if is_file and ("__init__.py" not in {file[-1] for file in inside if file[:-1] == kept.file[:-1]}):
        sys.path.insert(0, str(target.joinpath(*kept.file[:-1])))


class _Called(BaseException):
    """Ends the task at its call of the model."""


def code_before_the_model(config: Config) -> list[str]:
    """The settings that name it. The inputs of a callable source come ready for the model."""
    named = {"data.collate": config.data.collate or "", "task.name": config.task.name}
    return [key for key, name in named.items() if ":" in name and ":" not in config.data.source]


class ModelInputs:
    """Each sample goes through that code alone, so that none is mixed with another or put in its place."""

    def __init__(
        self,
        interface: ModelSignature,
        collate: Collate | None,
        model: nn.Module,
        task: Any,
        device: torch.device,
    ) -> None:
        """`task` is None for a built-in one. What can't be done for a lone sample is refused."""
        assert interface.input
        self._interface, self._collate, self._device = interface, collate or default_collate, device
        self._model, self._task, tried = model, task, interface.input.made_up(TRIED_SAMPLES)
        if isinstance(task, nn.Module):
            task.eval()
        try:
            if task and self._given_by_task(self._collate(interface.labelled(tried[:1]))) is None:
                log.warning(
                    "The run's task does not call the model with one tensor. It gets the inputs as they are."
                )
                self._task = None
            draws = torch.stack([self._inputs(tried[:1], seed).cpu().float() for seed in range(DRAWS)])
            self._is_random = not all(_are_equal(one, draws[0]) for one in draws)
            self.changes_inputs = not _scatter_around(draws, tried[:1].float())
            self._refuse_what_needs_more(tried)
        except InputError:
            raise
        except Exception as error:
            problem = (
                f"The run's data.collate gives the model no input for a lone sample ({short_error(error)})"
            )
            raise InputError(f"{problem}. {_OWN_CODE}") from None

    def __call__(self, inputs: Tensor) -> Tensor:
        # Augmentation and noise, which a prediction goes without.
        if self._is_random and not self.changes_inputs:
            return inputs
        return torch.cat([self._inputs(one) for one in inputs.split(1)])

    def _refuse_what_needs_more(self, tried: Tensor) -> None:
        """Than the sample itself. What draws at random, as MixUp does, may use the batch."""
        whole, who = self._inputs(tried), "The run's data.collate or task makes the model's input from"
        if not _are_equal(whole, self._inputs(tried, label=1)):
            raise InputError(f"{who} the label too, which a prediction lacks. {_OWN_CODE}")
        is_steady = all(_are_equal(whole, self._inputs(tried, seed)) for seed in range(DRAWS))
        if is_steady and not all(any(_are_equal(one, other) for other in whole) for one in self(tried)):
            raise InputError(f"{who} the other samples of its batch too. {_OWN_CODE}")

    def _inputs(self, inputs: Tensor, seed: int = 0, label: int = 0) -> Tensor:
        with seeded_on(self._device, seed):
            batch = self._collate(self._interface.labelled(inputs, label))
            given = self._given_by_task(batch) if self._task else inputs_and_labels(batch)[0]
        if not isinstance(given, Tensor):
            raise InputError(f"The run's own code does not give the model one tensor. {_OWN_CODE}")
        return given

    def _given_by_task(self, batch: Any) -> Tensor | None:
        def stop(*inputs: Any, **named: Any) -> NoReturn:
            raise _Called(*inputs, *named.values())

        # Unlike a hook, this also sees a call of `forward` itself.
        with patch.dict(vars(self._model), forward=stop), torch.no_grad(), suppress(Exception):
            try:
                self._task.loss(self._model, move_to_device(batch, self._device))
            except _Called as call:
                return call.args[0] if len(call.args) == 1 and isinstance(call.args[0], Tensor) else None
        return None


def _scatter_around(draws: Tensor, plain: Tensor) -> bool:
    """Whether one of them is `plain`, or their mean is."""
    if draws.shape[1:] != plain.shape:
        return False
    is_met = any(_are_equal(one, plain) for one in draws)
    return is_met or bool((draws.mean(0) - plain).norm() < draws.std(0).norm() / 2)


def _are_equal(first: Tensor, second: Tensor) -> bool:
    first, second = first.cpu().float(), second.cpu().float()
    return first.shape == second.shape and torch.allclose(first, second, 1e-4, 1e-5, equal_nan=True)


@dataclass
class TrainedRun:
    request: InferenceRequest
    folder: RunFolder
    record: dict[str, Any]
    config: Config
    weights: Weights
    interface: ModelSignature
    # Whether the user chose the checkpoint.
    names_weights: bool

    @cached_property
    def device(self) -> torch.device:
        return select_device(self.config.run)

    @cached_property
    def settled(self) -> RecordedData:
        return recorded_data(self.folder)

    @property
    def threshold(self) -> float:
        """The probability from which a label counts, in a multi-label task."""
        task = self.config.task
        return MultilabelArgs.model_validate(task.args if task.name == "multilabel" else {}).threshold

    @property
    def piece(self) -> int:
        """How many samples one process took at a time."""
        training = self.config.training
        return -(-training.batch_size // training.accumulation_steps)

    def untrained_model(self) -> nn.Module:
        with self._seeded():
            return self._built()

    def model_and_task(self, precision: Precision, device: torch.device) -> tuple[nn.Module, Any]:
        """Built in training's order, so that a task draws the same, as for a random projection."""
        with self._seeded():
            model = self._built()
            task = build_task(self.config.task, device, self.interface.classes)
        return self._loaded(model, precision).to(device), task

    def model_inputs(self, model: nn.Module, device: torch.device) -> ModelInputs | None:
        """None if no code of the user's lies between the preprocessing and the model."""
        task, keys = None, code_before_the_model(self.config)
        try:
            with self._seeded():
                if "task.name" in keys:
                    # Training built the model first, and a task may draw.
                    self._built()
                    task = build_task(self.config.task, device)
        # It may need what only training had, such as a teacher's weights.
        except Exception as error:
            log.warning(
                "The run's task can't be built here (%s). It is taken to pass the inputs on as they are.",
                short_error(error),
            )
        if not self.interface.preprocessing or not (task or "data.collate" in keys):
            return None
        return ModelInputs(self.interface, collate_of(self.config), model, task, device)

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        with seeded(derive_seed(self.config.seed, "globals")):
            torch.default_generator.manual_seed(self.config.seed)
            yield

    def _built(self) -> nn.Module:
        return build_model(self.config.model, _Recorded(self), self.config.task.name, fresh=False)

    def model(self, precision: Precision = "fp32") -> nn.Module:
        """On the CPU, in eval mode."""
        return self._loaded(self.untrained_model(), precision)

    def _loaded(self, model: nn.Module, precision: Precision) -> nn.Module:
        then = (self.weights.settings or {}).get("training", {}).get("precision")
        if not (precision == then and was_left_in_16_bits(self.weights.tensors, precision)):
            cast_weights(model, precision)
        try:
            load_model(model, self.weights.tensors)
        except ResumeError as error:
            found = str(error).splitlines()[1:-1]
            lines = [f"{self.weights.path}: its weights don't fit the model.", *found]
            raise InputError("\n".join([*lines, "Name the model that they were trained with."])) from None
        model.to("cpu").eval()
        return model


class _Recorded:
    """Stands in for the data, from which a built-in model takes its sizes."""

    def __init__(self, run: TrainedRun) -> None:
        self._run = run

    def inputs(self, most: int) -> Tensor:
        config, interface = self._run.config, self._run.interface
        if interface.input and interface.preprocessing and (collate := collate_of(config)):
            inputs: Tensor = inputs_and_labels(collate(interface.labelled(interface.input.made_up(most))))[0]
            return inputs.float()
        if interface.input:
            return torch.zeros(most, *interface.input.shape)
        return Examples(
            source_of(config, settled=self._run.settled).splits, collate_of(config), config.seed
        ).inputs(most)

    def classes(self) -> int:
        # A user's data may name none. Every built-in model ends with a row or a number for each output.
        tensors = self._run.weights.tensors
        sized = [one for one in tensors.values() if isinstance(one, Tensor) and one.ndim]
        return len(tensors[STD]) if STD in tensors else len(self._run.interface.classes) or len(sized[-1])


@contextmanager
def opened(request: InferenceRequest, code: Sequence[str] = MODEL_CODE) -> Iterator[TrainedRun]:
    """`code` lists the settings whose callables will be called."""
    folder, choice = folder_and_checkpoint(request)
    record = folder.record() or {}
    if not record["starts"]:
        raise InputError(f"{folder.path}: its run has not started to train. Try again when it has.")
    config = config_for(folder, record, request)
    weights = chosen_weights(folder, choice)
    _warn_of_other_settings(weights, record)
    wants_own = any(request.sets(dotted(path)) for path in callables_in(config.model_dump()))
    threads = choose_threads(config.run)
    # Without a recorded input, a built-in model takes its sizes from the data.
    knows_input = isinstance(stored := record.get(INTERFACE), dict) and stored.get("input")
    code = [*dict.fromkeys([*code, *code_before_the_model(config)])]
    used = code if stored and (knows_input or ":" in config.model.name) else ALL_CODE
    transforms = [f"data.augment.transforms.{n}.name" for n in range(len(config.data.augment.transforms))]
    is_trusted = may_run_its_code(folder, request, [*used, *transforms * ("data.source" in used)])
    with (
        finding_code(config, folder, used, wants_own, is_trusted),
        locate_setting_errors(config),
        torch_settings(threads, config.run.deterministic, fixed_shapes=False),
        explain_gpu_errors(config, IN_INFERENCE),
    ):
        interface = _interface(folder, record) or _from_data(config, recorded_data(folder))
        if choice not in (None, "best", "last"):
            _check_same_interface(weights, folder, interface)
        yield TrainedRun(request, folder, record, config, weights, interface, choice is not None)


def _warn_of_other_settings(weights: Weights, record: dict[str, Any]) -> None:
    """A checkpoint may come from another run, or from before --allow-changes."""
    if weights.settings:
        now = settings_of(Config.model_validate(record["settings"]))
        found = [
            one for one in diff_settings(weights.settings, now) if one.key.startswith(("data.", "model."))
        ]
        if found:
            log.warning("%s was trained with other settings than the run's (%s).", weights.path, found[0])


def _check_same_interface(weights: Weights, folder: RunFolder, ours: ModelSignature) -> None:
    """Another run's checkpoint may fit the model, and still mean other classes."""
    home, theirs = RunFolder(weights.path.resolve().parent.parent), None
    # A loose file may lie near anything.
    with suppress(InputError, ResumeError):
        theirs = _interface(home, home.record() or {})
    if theirs and (theirs.classes, theirs.preprocessing) != (ours.classes, ours.preprocessing):
        problem = f"its run has other classes or preprocessing than {folder.path}"
        raise InputError(f"{weights.path}: {problem}. Name it in place of the run, without --checkpoint.")


def _interface(folder: RunFolder, record: dict[str, Any]) -> ModelSignature | None:
    try:
        return ModelSignature.from_record(record[INTERFACE]) if record.get(INTERFACE) else None
    except (LookupError, TypeError, AttributeError) as error:
        cure = f"Restore the file, or remove `{INTERFACE}` from it to have that read from the data."
        raise InputError(
            f"{folder.path / RECORD}: its `{INTERFACE}` can't be read ({error}). {cure}"
        ) from None


def _from_data(config: Config, settled: RecordedData) -> ModelSignature:
    """For a run from before run.json held it."""
    source = source_of(config, settled=settled)
    interface = ModelSignature.of(config, source)
    if interface.input or ":" in config.task.name:
        return interface
    examples = Examples(source.splits, collate_of(config), config.seed)
    return replace(interface, input=InputSpec.of(examples.inputs(1)))
