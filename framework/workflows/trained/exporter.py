"""Makes a run's model in each format, loads it back, and compares it with the trained one."""

import json
import logging
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from framework.engine.plain import weights_sha256
from framework.host.errors import InputError, RunError, gist
from framework.loader.keys import key, seeded
from framework.workflows.trained import formats
from framework.workflows.trained.description import describe
from framework.workflows.trained.model_inputs import code_before_the_model
from framework.workflows.trained.run import TrainedRun

# Tracing sees a batch of two.
BATCH_SIZES = (1, 3, 8)
# As a share of the largest output. Other kernels round otherwise, by about a millionth of it.
TOLERANCE = 1e-3
Trial = tuple[Tensor, list[Tensor]]
log = logging.getLogger("crosstrain")


class UnavailableError(Exception):
    """A format that this model or machine does not allow. The message ends with the cure."""


class Exported(NamedTuple):
    content: bytes
    # The largest between its outputs and the trained model's. None if only the tensors could be compared.
    difference: float | None


class Exporter:
    def __init__(self, run: TrainedRun, wanted: Sequence[str]) -> None:
        self._run = run
        self._trials: list[Trial] = []
        self._program: ExportedProgram | None = None
        # Why there is no program.
        self._obstacle = ""
        shape: list[int | str] | None = ["batch", *run.interface.input.shape] if run.interface.input else None
        try:
            model = self._tried_model(wanted)
            if {"pt2", "onnx"} & set(wanted):
                shape = self._trace(model)
        except UnavailableError as reason:
            self._obstacle = str(reason)
        outputs = self._trials[-1][1] if self._trials else []
        is_row = len(outputs) == 1 and outputs[0].ndim in (1, 2) and len(outputs[0]) == BATCH_SIZES[-1]
        self.description = describe(
            run, shape if self._trials else None, outputs[0][0].numel() if is_row else None
        )

    def _tried_model(self, wanted: Sequence[str]) -> nn.Module:
        run, given = self._run, self._run.interface.input
        unknown = "so its inputs can't be told. Export it from your own code, with torch.export."
        if given is None:
            raise UnavailableError(f"training never called the model with just one tensor, {unknown}")
        try:
            model = run.model()
        except InputError as error:
            raise UnavailableError(f"the model can't be built.\n{error}") from None
        try:
            self._trials = [(one, self._outputs(model, one)) for one in map(given.made_up, BATCH_SIZES)]
        except Exception as error:
            problem = f"the model refuses {given.dtype} samples of shape {list(given.shape)} ({gist(error)})"
            raise UnavailableError(f"{problem}, {unknown}") from None
        if (
            list(wanted) != ["safetensors"]
            and (own := run.model_inputs(model, torch.device("cpu")))
            and own.changes_inputs
        ):
            keys = " or ".join(code_before_the_model(run.config))
            problem = f"The run's {keys} changes the inputs, and an export would not"
            cure = "Move that into the model's forward; or take the weights alone, with --format safetensors."
            raise InputError(f"{problem}. Nothing was written. {cure}")
        return model

    def _trace(self, model: nn.Module) -> list[int | str]:
        given = self._run.interface.input
        assert given is not None
        try:
            with formats.quietly():
                self._model, self._program = model, formats.traced(model, given)
        except Exception as error:
            cure = "Its forward must not branch on a tensor's values or the batch size, nor leave torch."
            raise UnavailableError(f"torch.export can't trace the model ({gist(error)}). {cure}") from None
        shape = formats.input_shape(self._program)
        if "any" in shape:
            sizes = zip(given.shape, shape[1:], strict=True)
            shorter = given._replace(shape=tuple(max(2, n - 1) if free == "any" else n for n, free in sizes))
            with suppress(Exception):
                self._trials.insert(0, (one := shorter.made_up(3), self._outputs(model, one)))
        return shape

    def _outputs(self, model: formats.Model, inputs: Tensor) -> list[Tensor]:
        with torch.no_grad(), seeded(key(self._run.config.seed, "export")):
            # Copies, as a model may change its input, and use its output's memory again.
            return [one.clone() for one in formats.tensors_in(model(inputs.clone()))]

    def checked(self, name: str) -> Exported:
        description = json.dumps(self.description)
        if name == "safetensors":
            return self._as_safetensors(description)
        if name == "onnx" and (lacking := formats.lacking_for_onnx()):
            cure = f"Run: pip install {' '.join(lacking)}"
            raise UnavailableError(f"that needs the packages of the onnx extra. {cure}")
        if self._program is None:
            raise UnavailableError(self._obstacle)
        write = formats.to_pt2 if name == "pt2" else partial(formats.to_onnx, self._model)
        read = formats.from_pt2 if name == "pt2" else formats.from_onnx
        try:
            with formats.quietly():
                content = write(self._program, description)
        except Exception as error:
            cure = "Take another format, or change the layer that it names."
            raise UnavailableError(f"torch can't convert the model ({gist(error)}). {cure}") from None
        return Exported(content, self._compared(name, lambda: read(content)))

    def _as_safetensors(self, description: str) -> Exported:
        weights = self._run.weights.tensors
        content = formats.to_safetensors(weights, description)
        stored = formats.from_safetensors(content)
        if weights_sha256(stored) != weights_sha256(weights):
            raise _failed("safetensors", "its tensors are not those of the checkpoint")
        if others := [name for name in weights if name not in stored]:
            log.warning("safetensors holds tensors alone, so it leaves out: %s.", ", ".join(others))
        if not self._trials:
            return Exported(content, None)

        def loaded() -> nn.Module:
            model = self._run.untrained_model()
            state = OrderedDict(stored)
            # Some layers refuse to load without a version, which model.weights supplies in this way.
            vars(state)["_metadata"] = getattr(model.state_dict(), "_metadata", {})
            model.load_state_dict(state, strict=False)
            model.eval()
            return model

        return Exported(content, self._compared("safetensors", loaded))

    def _compared(self, name: str, load: Callable[[], formats.Model]) -> float:
        try:
            with formats.quietly():
                model = load()
                answers = [self._outputs(model, inputs) for inputs, _ in self._trials]
        except Exception as error:
            raise _failed(name, f"it can't be loaded and run ({gist(error)})") from None
        largest = 0.0
        for (inputs, expected), found in zip(self._trials, answers, strict=True):
            on = f"for a batch of {len(inputs)}"
            if [one.shape for one in found] != [one.shape for one in expected]:
                raise _failed(name, f"{on}, its outputs have another shape than the trained model's")
            for theirs, ours in zip(found, expected, strict=True):
                difference, scale = _distance(theirs.double(), ours.double())
                if not difference <= TOLERANCE * scale + 1e-6:
                    raise _failed(name, f"{on}, outputs of up to {scale:.3g} are off by {difference:.3g}")
                largest = max(largest, difference)
        return largest


def _distance(theirs: Tensor, ours: Tensor) -> tuple[float, float]:
    """The largest difference, and the largest output. A mask of -inf must be the same in both."""
    if not ours.numel():
        return 0.0, 0.0
    alike = (theirs == ours) | (theirs.isnan() & ours.isnan())
    sizes = torch.where(ours.isfinite(), ours.abs(), 0)
    return float(torch.where(alike, 0, (theirs - ours).abs()).max()), float(sizes.max())


def _failed(name: str, problem: str) -> RunError:
    cause = "The model may draw random numbers in eval mode, or keep state between calls."
    return RunError(f"The {name} export failed its check: {problem}. Nothing was written.\n{cause}")
