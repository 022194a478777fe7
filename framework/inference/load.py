"""Opens a trained run for evaluate, predict and export: its settings, weights, code and model."""

import importlib
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from framework.config.edit import diff_settings, settings_of
from framework.config.fields import dotted
from framework.config.imports import file_of_module, import_callable, using_objects
from framework.config.load import callables_in, load_for_any_system, locate_setting_errors
from framework.config.schema import ClassificationArgs, Config, MultilabelArgs, names_an_object
from framework.data.dataset import Collate, Examples, inputs_and_labels
from framework.data.splits import RecordedData
from framework.engine.device_transform import DeviceTransform
from framework.engine.devices import (
    IN_INFERENCE,
    choose_threads,
    explain_gpu_errors,
    move_to_device,
    seeded_on,
    select_device,
    torch_settings,
)
from framework.engine.model_state import left_out, load_model, load_task, load_task_weights
from framework.engine.precision import Precision, cast_weights, was_left_in_16_bits
from framework.host.errors import InputError, ResumeError, is_users_file, short_error
from framework.host.files import host_path, is_foreign, latest_version, local_path
from framework.loader.rng import derive_seed, seeded
from framework.models.build import build_model
from framework.models.weights import STD
from framework.report.run_files import RECORD, SWEEP_RECORD
from framework.runs.loaders import collate_of, recorded_data, source_of
from framework.runs.objects import Objects
from framework.runs.provenance import OUTSIDE, SIGNATURE_KEY, InputSpec, ModelSignature
from framework.runs.resume import Weights, load_weights, weights_with_final_task
from framework.runs.run_dir import CONFIG, SOURCE, RunFolder
from framework.runs.trust import RunCode
from framework.tasks.base import build_task, members_of

log = logging.getLogger("crosstrain")

# The settings whose callables are needed to build the model, the task too, and to score them.
MODEL_CODE = ("model.name",)
TASK_CODE = (*MODEL_CODE, "task.name")
_DATA_CODE = "data.source", "data.decode", "data.collate", "data.device_transform", "data.batch_sampler"
ALL_CODE = (*TASK_CODE, *_DATA_CODE)

# In the folder of a cross-validation: the runs of its folds, and their predictions of their own val sets.
FOLDS, OUT_OF_FOLD = "folds.json", "oof.csv"

# To probe a collate function or a task: how many samples, and how many seeds.
_PROBE_SAMPLES, _PROBE_SEEDS = 3, 16
_EXPORT_HINT = "Export the weights with --format safetensors, and call the model from your own code."

# A relative path, as in `Path.parts`.
_Parts = tuple[str, ...]


@dataclass(frozen=True)
class InferenceRequest:
    """The arguments that evaluate, predict and export have in common."""

    run: str
    overrides: Sequence[str] = ()
    checkpoint: str | None = None
    trust: bool = False
    # From Python: the name of each object that was passed, and its stand-in, by the key of their setting.
    names: Mapping[str, str] = field(default_factory=dict)
    objects: Objects = field(default_factory=Objects)

    @property
    def overridden(self) -> list[str]:
        return [override.partition("=")[0].strip() for override in self.overrides]

    def sets(self, *keys: str) -> bool:
        """Whether an override names one of these settings, or something inside one."""
        return any(f"{given}.".startswith(f"{key}.") for given in self.overridden for key in keys)


@contextmanager
def open_run(request: InferenceRequest, code: Sequence[str] = MODEL_CODE) -> Iterator["TrainedRun"]:
    """Load a run, and make its code importable. `code` lists the settings whose callables will be called."""
    folder, checkpoint = folder_and_checkpoint(request)
    record = folder.record() or {}
    if not record["starts"]:
        raise InputError(f"{folder.path}: its run has not started to train. Try again when it has.")
    config = config_for(folder, record, request)
    _drop_training_objects(config)
    weights = load_weights(folder, checkpoint)
    _warn_of_other_settings(weights, record)
    prefers_current = any(request.sets(dotted(path)) for path in callables_in(config.model_dump()))
    threads = choose_threads(config.run)
    # Without a recorded input, a built-in model takes its sizes from the data, which may need any code.
    knows_input = isinstance(stored := record.get(SIGNATURE_KEY), dict) and stored.get("input")
    needs_data = not (stored and (knows_input or config.model.is_callable))
    keys = ALL_CODE if needs_data else [*dict.fromkeys([*code, *code_before_model(config)])]
    transforms = [f"data.augment.transforms.{n}.name" for n in range(len(config.data.augment.transforms))]
    is_trusted = check_trust(folder, request, [*keys, *transforms * ("data.source" in keys)])
    with (
        using_objects(request.objects),
        _use_trained_code(config, folder, keys, prefers_current, is_trusted),
        locate_setting_errors(config),
        torch_settings(threads, config.run.deterministic, fixed_shapes=False),
        explain_gpu_errors(config, IN_INFERENCE),
    ):
        signature = _stored_signature(folder, record) or _signature_from_data(config, recorded_data(folder))
        if checkpoint not in (None, "best", "last"):
            _check_same_signature(weights, folder, signature)
        yield TrainedRun(request, folder, record, config, weights, signature, checkpoint is not None)


class UnbuiltTaskError(Exception):
    """The task can't be built, so its members are not known."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(str(cause) if isinstance(cause, InputError) else short_error(cause))
        self.cause = cause


@dataclass
class TrainedRun:
    """A run that `open_run` has loaded. It builds the model and the task on demand."""

    request: InferenceRequest
    folder: RunFolder
    record: dict[str, Any]
    config: Config
    weights: Weights
    signature: ModelSignature
    user_chose_checkpoint: bool

    @cached_property
    def device(self) -> torch.device:
        return select_device(self.config.run)

    @cached_property
    def recorded_data(self) -> RecordedData:
        return recorded_data(self.folder)

    @property
    def threshold(self) -> float:
        """The probability from which a label counts, in a multi-label task."""
        task = self.config.task
        return MultilabelArgs.model_validate(task.args if task.name == "multilabel" else {}).threshold

    @property
    def tta(self) -> str | None:
        """The test-time augmentation of the built-in classification task."""
        task = self.config.task
        return ClassificationArgs.model_validate(task.args if task.name == "classification" else {}).tta

    def model(self) -> nn.Module:
        """The trained model, in float32 on the CPU, in eval mode."""
        model, _ = self.build()
        return self.with_weights(model, "fp32")

    def build(self, task_device: torch.device | None = None) -> tuple[nn.Module, Any]:
        """Build the untrained model and, given a device for it, the task."""
        config = self.config
        # In training's order, so that a task gets the same random numbers, as for a random projection.
        with seeded(derive_seed(config.seed, "globals")):
            torch.default_generator.manual_seed(config.seed)
            # The task that it was trained for decides a built-in model's layers.
            trained_for = self.record["settings"]["task"]["name"]
            is_fresh = bool(left_out(self.weights.tensors))
            model = build_model(config.model, _RecordedSizes(self), trained_for, is_fresh)
            task = build_task(config.task, task_device, self.signature.classes) if task_device else None
        return model, task

    def build_if_task_has(self, member: str, device: torch.device) -> tuple[nn.Module, Any] | None:
        """The untrained model and the restored task, or None if the task lacks this optional member."""
        settings, maker = self.config.task, None
        # In a run of an earlier release, which lacks this setting, such a method is only the task's helper.
        is_older = "checkpoint_weights" not in self.record["settings"]["run"]
        is_replaced = self.request.sets("task.name") or "task.name" in self.request.names
        if not settings.is_callable or (is_older and not is_replaced):
            return None
        try:
            maker = import_callable("task.name", settings.name)
            model, task = self.build(device)
        # It may need what only training had. That matters only if it may have the member.
        except Exception as error:
            if "task.name" in self.request.objects:
                maker = type(self.request.objects["task.name"]())
            if hasattr(maker, member):
                raise
            if isinstance(maker, type):
                return None
            raise UnbuiltTaskError(error) from None
        if not getattr(members_of(task), member):
            return None
        self.restore_task(task, device)
        if isinstance(task, nn.Module):
            task.eval()
        return model, task

    def restore_task(self, task: Any, device: torch.device) -> None:
        """Load the task's state, unless another task has been named or passed."""
        trained_with = self.record["settings"]["task"]["name"]
        saved = (
            self.weights if self.user_chose_checkpoint else weights_with_final_task(self.folder, self.weights)
        )
        if self.config.task.name.rpartition(":")[2] == trained_with.rpartition(":")[2]:
            load_task(task, saved.task_state, device)
            load_task_weights(task, saved.task_weights)
        elif ":" in trained_with and (saved.task_state or saved.task_weights):
            log.warning("The run's task was %s, so this one does not get its saved state.", trained_with)

    def input_transform(self, model: nn.Module, device: torch.device) -> "InputTransform | None":
        """None if no code of the user's lies between the preprocessing and the model."""
        task, keys = None, code_before_model(self.config)
        try:
            if "task.name" in keys:
                _, task = self.build(device)
        # It may need what only training had, such as a teacher's weights.
        except Exception as error:
            assumption = "It is taken to pass the inputs on as they are."
            log.warning("The run's task can't be built here (%s). %s", short_error(error), assumption)
        if not self.signature.preprocessing or not (task or set(keys) - {"task.name"}):
            return None
        return InputTransform(self, model, task, device)

    def with_weights(self, model: nn.Module, precision: Precision) -> nn.Module:
        """Load the run's weights into `model`, and return it on the CPU, in eval mode."""
        trained_in = (self.weights.settings or {}).get("training", {}).get("precision")
        if not (precision == trained_in and was_left_in_16_bits(self.weights.tensors, precision)):
            cast_weights(model, precision)
        try:
            load_model(model, self.weights.tensors)
        except ResumeError as error:
            hint = (
                error.hint if left_out(self.weights.tensors) else "Name the model that it was trained with."
            )
            raise InputError(f"{self.weights.path}: {error.message}\n{hint}") from None
        model.to("cpu").eval()
        return model


class _RecordedSizes:
    """Stands in for the data, from which a built-in model takes its sizes."""

    def __init__(self, run: TrainedRun) -> None:
        self._run = run

    def inputs(self, most: int) -> Tensor:
        config, signature = self._run.config, self._run.signature
        if not signature.input:
            source = source_of(config, recorded=self._run.recorded_data)
            return Examples(source.splits, _batch_maker(config), config.seed).inputs(most)
        if signature.preprocessing and (collate := _batch_maker(config)):
            # What it draws must not change the model's first weights.
            with seeded(config.seed):
                batch = collate(signature.as_samples(signature.input.random_batch(most)))
            inputs: Tensor = inputs_and_labels(batch)[0]
            return inputs.float()
        return torch.zeros(most, *signature.input.shape)

    def classes(self) -> int:
        # A user's data may name none. Every built-in model ends with a row or a number for each output.
        tensors = self._run.weights.tensors
        sized = [tensor for tensor in tensors.values() if isinstance(tensor, Tensor) and tensor.ndim]
        return len(tensors[STD]) if STD in tensors else len(self._run.signature.classes) or len(sized[-1])


# The run's folder, settings and signature


def folder_and_checkpoint(request: InferenceRequest) -> tuple[RunFolder, str | Path | None]:
    """Resolve the RUN argument, which is a run folder or a checkpoint in one."""
    path = local_path(request.run)
    if os.path.isfile(path):  # noqa: PTH113 - never raises
        parents = map(RunFolder, [*path.parents[:2], *path.resolve().parents[:2]])
        if (folder := next(filter(RunFolder.record, parents), None)) is None:
            hint = "Name the run's folder, and pass a checkpoint that lies elsewhere with --checkpoint."
            raise InputError(f"{path}: is not in a run folder. {hint}")
        if path.suffix != ".pt":
            raise InputError(f"{path}: is not a checkpoint. Name its run folder: {folder.path}")
        if request.checkpoint:
            raise InputError(f"argument --checkpoint: {path} is a checkpoint already. Name only one.")
        return folder, path
    if RunFolder(path).record():
        return RunFolder(path), request.checkpoint
    is_folder = os.path.isdir(path)  # noqa: PTH112 - never raises
    if is_folder and (path / SWEEP_RECORD).is_file():
        raise _sweep_error(path)
    parent = path if is_folder else local_path("runs")
    nearby = [RunFolder(file.parent) for file in parent.glob(f"*/{RECORD}")]
    latest = max(nearby, key=lambda folder: folder.last_used, default=None)
    hint = "Name a folder that `crosstrain train` wrote" + (f", such as {latest.path}" if latest else ".")
    problem = f"holds no {RECORD}, so it is not a run folder" if is_folder else "there is no such run"
    raise InputError(f"{request.run}: {problem}. {hint}")


def _sweep_error(path: Path) -> InputError:
    if (path / FOLDS).is_file():
        problem = "has a model for each fold, which only evaluate and predict average"
        return InputError(f"{path}: {problem}. Name one of the runs that {path / FOLDS} lists.")
    problem = "is a sweep that has no --folds, or has not finished, so it has no models to average"
    return InputError(
        f"{path}: {problem}. Run the sweep again to finish it, or name a run in {path / 'trials'}."
    )


def check_trust(folder: RunFolder, request: InferenceRequest, keys: Sequence[str] | None = None) -> bool:
    """Whether the run is trusted. If not, it raises unless `keys` name only the project's own code."""
    return RunCode(folder.path).check(request.trust, keys, [*request.overridden, *request.names])


def config_for(folder: RunFolder, record: dict[str, Any], request: InferenceRequest) -> Config:
    """The run's settings with the request's overrides, adapted to one process on this machine."""
    file = latest_version(folder.path / CONFIG)
    if not file.is_file():
        raise InputError(f"{file}: is missing. Restore it, or write it from the settings in {RECORD}.")
    named = (f"{key}={name}" for key, name in request.names.items())
    config, missing = load_for_any_system(str(file), *request.overrides, *named, of_a_run=True)
    if "task.name" in request.names and not (config.data.is_callable or config.data.label_kind):
        # The built-in task that it replaces may have decided how the labels are read.
        config.data.label_kind = (record.get(SIGNATURE_KEY) or {}).get("label_kind")
    if errors := [str(error) for path, error in missing.items() if request.sets(dotted(path))]:
        raise InputError("\n".join(errors))
    if key := next(filter(request.sets, ["data.image_size", "data.resize", "data.normalize"]), None):
        raise InputError(f"argument {key}: can't be changed, as the model gets the run's own preprocessing.")
    if config.task.name == "auto":
        raise InputError("argument task.name=auto: the run has chosen its task. Remove it.")
    run, training = config.run, config.training
    if run.device != "cpu" and not request.sets("run.device"):
        run.device = "auto"
    if run.threads != "auto" and not request.sets("run.threads"):
        # As in training, but no more than this machine has.
        trained_with, run.threads = run.threads, "auto"
        run.threads = min(trained_with, choose_threads(run))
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


def _drop_training_objects(config: Config) -> None:
    """Objects that only training needs are not asked for."""
    augment = config.data.augment
    augment.transforms = [one for one in augment.transforms if not names_an_object(one.name)]
    if names_an_object(config.data.batch_sampler):
        vars(config.data).update(batch_sampler=None, batch_sampler_args={})


def _warn_of_other_settings(weights: Weights, record: dict[str, Any]) -> None:
    """A checkpoint may come from another run, or from before --allow-changes."""
    if weights.settings:
        changes = diff_settings(weights.settings, settings_of(Config.model_validate(record["settings"])))
        if found := [change for change in changes if change.key.startswith(("data.", "model."))]:
            log.warning("%s was trained with other settings than the run's (%s).", weights.path, found[0])


def _stored_signature(folder: RunFolder, record: dict[str, Any]) -> ModelSignature | None:
    try:
        return ModelSignature.from_record(record[SIGNATURE_KEY]) if record.get(SIGNATURE_KEY) else None
    except (LookupError, TypeError, AttributeError) as error:
        problem = f"its `{SIGNATURE_KEY}` can't be read ({error})"
        hint = f"Restore the file, or remove `{SIGNATURE_KEY}` from it to have that read from the data."
        raise InputError(f"{folder.path / RECORD}: {problem}. {hint}") from None


def _signature_from_data(config: Config, recorded: RecordedData) -> ModelSignature:
    """For a run whose run.json has none."""
    source = source_of(config, recorded=recorded)
    signature = ModelSignature.of(config, source)
    if signature.input or config.task.is_callable:
        return signature
    examples = Examples(source.splits, _batch_maker(config), config.seed)
    return replace(signature, input=InputSpec.of(examples.inputs(1)))


def _check_same_signature(weights: Weights, folder: RunFolder, ours: ModelSignature) -> None:
    """Another run's checkpoint may fit the model, and still mean other classes."""
    home, theirs = RunFolder(weights.path.resolve().parent.parent), None
    # A loose file may lie near anything.
    with suppress(InputError):
        theirs = _stored_signature(home, home.record() or {})
    if theirs and (theirs.classes, theirs.preprocessing) != (ours.classes, ours.preprocessing):
        problem = f"its run has other classes or preprocessing than {folder.path}"
        raise InputError(f"{weights.path}: {problem}. Name it in place of the run, without --checkpoint.")


# The user's code between the preprocessing and the model


def code_before_model(config: Config) -> list[str]:
    """The settings that name such code. The inputs of a callable source come ready for the model."""
    data, task = config.data, config.task.name
    names = {"data.collate": data.collate, "data.device_transform": data.device_transform, "task.name": task}
    return [key for key, name in names.items() if ":" in (name or "") and not data.is_callable]


def _batch_maker(config: Config) -> Collate | None:
    """The user's collate function and device transform as one, if there is either."""
    collate = collate_of(config)
    if config.data.device_transform is None:
        return collate
    return DeviceTransform(config, select_device(config.run)).after(collate)


class _ModelCalled(BaseException):
    """Stops a task's `loss` at its call of the model, and carries the arguments."""


class InputTransform:
    """Does to a batch what the user's `code_before_model` did.

    Each sample goes through that code alone, so that none is mixed with another or put in its place. Code
    that needs the label, or the rest of the batch, is refused.
    """

    def __init__(self, run: TrainedRun, model: nn.Module, task: Any, device: torch.device) -> None:
        """`task` is None for a built-in one."""
        self._signature = signature = run.signature
        assert signature.input
        self._collate = _batch_maker(run.config) or default_collate
        self._code = " or ".join(code_before_model(run.config))
        self._model, self._task, self._device = model, task, device
        probe = signature.input.random_batch(_PROBE_SAMPLES)
        if isinstance(task, nn.Module):
            task.eval()
        try:
            if task and self._input_from_task(self._collate(signature.as_samples(probe[:1]))) is None:
                problem = "The run's task does not call the model with one tensor"
                log.warning("%s. It gets the inputs as they are.", problem)
                self._task = None
            draws = torch.stack([self._apply(probe[:1], seed).cpu().float() for seed in range(_PROBE_SEEDS)])
            self._is_random = not all(_are_close(draw, draws[0]) for draw in draws)
            self.changes_inputs = not _are_centred_on(draws, probe[:1].float())
            self._check_needs_only_the_sample(probe)
        except InputError:
            raise
        except Exception as error:
            problem = f"The run's {self._code} gives the model no input for a lone sample"
            raise InputError(f"{problem} ({short_error(error)}). {_EXPORT_HINT}") from None

    def __call__(self, inputs: Tensor) -> Tensor:
        # That is augmentation or noise, which a prediction goes without.
        if self._is_random and not self.changes_inputs:
            return inputs
        return torch.cat([self._apply(sample) for sample in inputs.split(1)])

    def _check_needs_only_the_sample(self, probe: Tensor) -> None:
        batch, problem = self._apply(probe), f"The run's {self._code} makes the model's input from"
        if not _are_close(batch, self._apply(probe, label=1)):
            raise InputError(f"{problem} the label too, which a prediction lacks. {_EXPORT_HINT}")
        # Random code, such as MixUp, may use the batch.
        if not all(_are_close(batch, self._apply(probe, seed)) for seed in range(_PROBE_SEEDS)):
            return
        if not all(any(_are_close(alone, row) for row in batch) for alone in self(probe)):
            raise InputError(f"{problem} the other samples of its batch too. {_EXPORT_HINT}")

    def _apply(self, inputs: Tensor, seed: int = 0, label: int = 0) -> Tensor:
        with seeded_on(self._device, seed):
            batch = self._collate(self._signature.as_samples(inputs, label))
            result = self._input_from_task(batch) if self._task else inputs_and_labels(batch)[0]
        if not isinstance(result, Tensor):
            raise InputError(f"The run's own code does not give the model one tensor. {_EXPORT_HINT}")
        return result

    def _input_from_task(self, batch: Any) -> Tensor | None:
        def stop(*args: Any, **kwargs: Any) -> NoReturn:
            raise _ModelCalled(*args, *kwargs.values())

        attributes = vars(self._model)
        before = dict(attributes)
        # Unlike a hook, this also sees a direct call of `forward`.
        attributes["forward"] = stop
        try:
            with torch.no_grad(), suppress(Exception):
                self._task.loss(self._model, move_to_device(batch, self._device))
        except _ModelCalled as call:
            return call.args[0] if len(call.args) == 1 and isinstance(call.args[0], Tensor) else None
        finally:
            attributes.clear()
            attributes.update(before)
        return None


def _are_centred_on(draws: Tensor, original: Tensor) -> bool:
    """Whether one of the draws is `original`, or their mean is."""
    if draws.shape[1:] != original.shape:
        return False
    is_among = any(_are_close(draw, original) for draw in draws)
    return is_among or bool((draws.mean(0) - original).norm() < draws.std(0).norm() / 2)


def _are_close(first: Tensor, second: Tensor) -> bool:
    first, second = first.cpu().float(), second.cpu().float()
    return first.shape == second.shape and torch.allclose(first, second, 1e-4, 1e-5, equal_nan=True)


# The run's copy of the user's code


@contextmanager
def _use_trained_code(
    config: Config, folder: RunFolder, keys: Sequence[str], prefers_current: bool, is_trusted: bool
) -> Iterator[None]:
    """Make the settings in `keys` import the run's copy of the code, if the user's has changed or is gone.

    With `prefers_current`, the copy stands in only for what is gone. An untrusted copy is never used.
    """
    copy = _SourceCopy(folder)
    copied = [found for key in keys if (found := copy.find(config, key))]
    changed = sorted({name for item in copied for name in copy.changed_files(item)})
    listed = ", ".join(changed[:3]) + ", ..." * (len(changed) > 3)
    prefers_current |= not is_trusted
    if prefers_current:
        copied = [item for item in copied if item.current is None and is_trusted]
        if changed:
            hint = " For the run's copy, pass --trust." * (not is_trusted)
            log.warning("Using your code as it is now. Since the run, this has changed: %s.%s", listed, hint)
    if changed and not prefers_current:
        hint = f"For the code as it is now, add {copied[0].key}={copied[0].reference}"
        reason = f"as this has changed: {listed}"
        log.warning("Using the run's copy of your code, in %s, %s. %s", copy.path, reason, hint)
    elif any(item.current is None for item in copied):
        log.warning("Using the run's copy of your code, in %s.", copy.path)
    else:
        yield
        return
    # A copy of the copy: Python would write __pycache__ into the run, and workers would find its framework/.
    with tempfile.TemporaryDirectory(prefix="crosstrain-", ignore_cleanup_errors=True) as scratch:
        before = list(sys.path)
        try:
            for item in copied:
                copy.install(item, config, host_path(scratch))
            importlib.invalidate_caches()
            yield
        finally:
            sys.path[:] = before
            _forget_modules_in(Path(scratch).name)


@dataclass(frozen=True)
class _CopiedCallable:
    """A setting's callable whose file is in the run's copy."""

    key: str
    reference: str
    # The folder in the copy that stands for the user's: () for the project, or (OUTSIDE, setting).
    root: _Parts
    # Its file, from that root.
    file: _Parts
    # The file that the reference names now, if there is one.
    current: Path | None


class _SourceCopy:
    """The latest copy of the source in a run folder, without its framework/."""

    def __init__(self, folder: RunFolder) -> None:
        later = (folder.path / f"{SOURCE}-{start}" for start in range(folder.starts, 1, -1))
        self.path = next(filter(os.path.isdir, later), folder.path / SOURCE)
        names = [file.relative_to(self.path).parts for file in sorted(self.path.glob("**/*.py"))]
        names = [name for name in names if name[0] != "framework"]
        # Each as a root and a file, as in _CopiedCallable.
        self._files = [(name[:2], name[2:]) if name[0] == OUTSIDE else ((), name) for name in names]

    def find(self, config: Config, key: str) -> _CopiedCallable | None:
        """None for a built-in name, an object, and a module of an installed package."""
        section, setting = key.split(".")
        reference = getattr(getattr(config, section), setting) or ""
        if names_an_object(reference) or not (module := reference.rpartition(":")[0]):
            return None
        *packages, last = module.split(".")
        is_file = module.endswith(".py")
        paths = [_parts(module)] if is_file else [(*packages, f"{last}.py"), (*packages, last, "__init__.py")]
        matches: list[tuple[_Parts, _Parts]] = []
        for path in paths:
            for root, file in self._files:
                # Outside, only the end of a path is kept. Inside, a module may lie under src/.
                if path[-len(file) :] == file if root else file[0 if is_file else -len(path) :] == path:
                    matches.append((root, file))
        if not matches:
            return None
        own_root = OUTSIDE, section if setting in ("name", "source") else setting
        root, file = min(matches, key=lambda match: (match[0] != own_root, bool(match[0]), len(match[1])))
        current = _current_file(module)
        # The end of an installed module's path, such as __init__.py, may be that of a file of the user's too.
        is_certain = is_file or root == own_root or file in paths
        if current and not (is_certain or is_users_file(str(current))):
            return None
        return _CopiedCallable(key, reference, root, file, current)

    def changed_files(self, item: _CopiedCallable) -> Iterator[str]:
        """The files under the callable's root that differ from the user's."""
        if item.current is None:
            return
        parents = item.current.parents
        current_root = parents[min(len(item.file), len(parents)) - 1]
        for file in self._files_under(item.root):
            if _read_code(current_root.joinpath(*file)) != _read_code(self.path.joinpath(*item.root, *file)):
                yield "/".join(file)

    def install(self, item: _CopiedCallable, config: Config, scratch: Path) -> None:
        """Copy the callable's root to `scratch`, and point its setting and sys.path there."""
        module, _, name = item.reference.rpartition(":")
        is_file, files = module.endswith(".py"), self._files_under(item.root)
        top = target = scratch.joinpath(*item.root or ["project"])
        if item.root and ("__init__.py",) in files:
            # The copy of a package lacks the package's own name.
            parents = _parts(module)[: -len(item.file)] if is_file else ()
            target = top / (parents[-1] if parents else module.partition(".")[0] or "package")
        for file in files:
            target.joinpath(*file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.path.joinpath(*item.root, *file), target.joinpath(*file))
        if is_file:
            section, setting = item.key.split(".")
            vars(getattr(config, section))[setting] = f"{target.joinpath(*item.file).as_posix()}:{name}"
        elif not item.root:
            depth = module.count(".") + 1 + (item.file[-1] == "__init__.py")
            sys.path.insert(0, str(top.joinpath(*item.file[:-depth])))
        # First, or the project's own packages and neighbours would be imported in their place.
        sys.path.insert(0, str(top))
        if is_file and (*item.file[:-1], "__init__.py") not in files:
            sys.path.insert(0, str(target.joinpath(*item.file[:-1])))

    def _files_under(self, root: _Parts) -> list[_Parts]:
        return [file for its_root, file in self._files if its_root == root]


def _parts(path: str) -> _Parts:
    return PurePosixPath(path.replace("\\", "/")).parts


def _current_file(module: str) -> Path | None:
    if module.endswith(".py"):
        return local_path(module).resolve() if os.path.isfile(local_path(module)) else None  # noqa: PTH113
    return file_of_module(module)


def _read_code(path: Path) -> bytes | None:
    with suppress(OSError):
        return path.read_bytes().replace(b"\r\n", b"\n")
    return None


def _forget_modules_in(folder: str) -> None:
    for name, module in list(sys.modules.items()):
        with suppress(AttributeError):
            # getattr would set off a lazy import.
            if folder in repr(object.__getattribute__(module, "__dict__").get("__spec__")):
                del sys.modules[name]
