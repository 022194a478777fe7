"""Opens a run for use: its settings on this machine, its weights, and its model. Its folder is only read."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from framework.config.changes import changes, settings_of
from framework.config.load import callables_in, placing_faults
from framework.config.model_schema import MultilabelArgs
from framework.config.schema import Config
from framework.config.section import dotted
from framework.data.examples import Examples
from framework.data.labelled import inputs_and_labels
from framework.data.settled import Settled
from framework.engine.devices import choose_threads, take_device, torch_settings
from framework.engine.gpu_errors import IN_INFERENCE, explaining_gpu_errors
from framework.engine.precision import Precision, fit_weights, was_left_in_16_bits
from framework.engine.state import load_model
from framework.engine.tasks import build_task
from framework.host.errors import InputError, ResumeError, gist
from framework.loader.keys import key, seeded
from framework.models.build import build_model
from framework.models.target_scale import STD
from framework.workflows.loaders import collate_of, source_of
from framework.workflows.own_split import settled_by
from framework.workflows.run_folder import RECORD, RunFolder
from framework.workflows.trained.interface import INTERFACE, Input, Interface
from framework.workflows.trained.model_inputs import ModelInputs, code_before_the_model
from framework.workflows.trained.request import Request, config_for, folder_and_checkpoint, may_run_its_code
from framework.workflows.trained.users_code import finding_code
from framework.workflows.trained.weights import Weights, chosen_weights

MODEL_CODE = ("model.name",)
ALL_CODE = (*MODEL_CODE, "task.name", "data.source", "data.collate")
log = logging.getLogger("crosstrain")


@dataclass
class TrainedRun:
    request: Request
    folder: RunFolder
    record: dict[str, Any]
    config: Config
    weights: Weights
    interface: Interface
    # Whether the user chose the checkpoint.
    names_weights: bool

    @cached_property
    def device(self) -> torch.device:
        return take_device(self.config.run)

    @cached_property
    def settled(self) -> Settled:
        return settled_by(self.folder)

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
                gist(error),
            )
        if not self.interface.preprocessing or not (task or "data.collate" in keys):
            return None
        return ModelInputs(self.interface, collate_of(self.config), model, task, device)

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        with seeded(key(self.config.seed, "globals")):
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
            fit_weights(model, precision)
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
def opened(request: Request, code: Sequence[str] = MODEL_CODE) -> Iterator[TrainedRun]:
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
        placing_faults(config),
        torch_settings(threads, config.run.deterministic, fixed_shapes=False),
        explaining_gpu_errors(config, IN_INFERENCE),
    ):
        interface = _interface(folder, record) or _from_data(config, settled_by(folder))
        if choice not in (None, "best", "last"):
            _check_same_interface(weights, folder, interface)
        yield TrainedRun(request, folder, record, config, weights, interface, choice is not None)


def _warn_of_other_settings(weights: Weights, record: dict[str, Any]) -> None:
    """A checkpoint may come from another run, or from before --allow-changes."""
    if weights.settings:
        now = settings_of(Config.model_validate(record["settings"]))
        found = [one for one in changes(weights.settings, now) if one.key.startswith(("data.", "model."))]
        if found:
            log.warning("%s was trained with other settings than the run's (%s).", weights.path, found[0])


def _check_same_interface(weights: Weights, folder: RunFolder, ours: Interface) -> None:
    """Another run's checkpoint may fit the model, and still mean other classes."""
    home, theirs = RunFolder(weights.path.resolve().parent.parent), None
    # A loose file may lie near anything.
    with suppress(InputError, ResumeError):
        theirs = _interface(home, home.record() or {})
    if theirs and (theirs.classes, theirs.preprocessing) != (ours.classes, ours.preprocessing):
        problem = f"its run has other classes or preprocessing than {folder.path}"
        raise InputError(f"{weights.path}: {problem}. Name it in place of the run, without --checkpoint.")


def _interface(folder: RunFolder, record: dict[str, Any]) -> Interface | None:
    try:
        return Interface.from_record(record[INTERFACE]) if record.get(INTERFACE) else None
    except (LookupError, TypeError, AttributeError) as error:
        cure = f"Restore the file, or remove `{INTERFACE}` from it to have that read from the data."
        raise InputError(
            f"{folder.path / RECORD}: its `{INTERFACE}` can't be read ({error}). {cure}"
        ) from None


def _from_data(config: Config, settled: Settled) -> Interface:
    """For a run from before run.json held it."""
    source = source_of(config, settled=settled)
    interface = Interface.of(config, source)
    if interface.input or ":" in config.task.name:
        return interface
    examples = Examples(source.splits, collate_of(config), config.seed)
    return replace(interface, input=Input.of(examples.inputs(1)))
