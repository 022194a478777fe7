"""`crosstrain export`: writes safetensors, .pt2 and ONNX, and checks each against the model."""

import io
import json
import logging
import os
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from framework import __version__
from framework.data.preprocessing import Preprocessing
from framework.engine.model_state import leaves, weights_sha256
from framework.host.errors import InputError, RunError, short_error
from framework.host.files import local_path, retry_if_locked, write_atomically, write_failure
from framework.inference.load import InferenceRequest, TrainedRun, code_before_the_model, opened
from framework.inference.outputs import check_output, meaning_of, names_of
from framework.loader.rng import derive_seed, seeded
from framework.runs.provenance import InputSpec
from framework.runs.resume import Weights

log = logging.getLogger("crosstrain")

# The description's name in a file's metadata.
KEY = "crosstrain"
ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
# Protocol buffers end at 2 GB.
MOST_ONNX_BYTES = 2**31 - 2**26
Model = Callable[[Tensor], Any]

FORMAT = 1
_MEANINGS = {
    "classification": "A logit for each of `classes`. The largest wins, and softmax gives probabilities.",
    "multilabel": "A logit for each of `classes`. A label applies where its sigmoid is `threshold` or more.",
    "regression": "One value for each of `classes`, in the units of the targets.",
}
_OPENING = [
    "Open the file with Pillow, and turn it upright by its EXIF orientation (ImageOps.exif_transpose).",
    "Divide 16-bit grey by 257, and round. Convert CMYK to sRGB by its ICC profile, if it has one.",
    "If it has transparency, convert it to RGBA and paste it, through its alpha, on a white RGB image.",
    "Convert it to RGB.",
]

# Tracing sees a batch of two.
BATCH_SIZES = (1, 3, 8)
# As a share of the largest output. Other kernels round otherwise, by about a millionth of it.
TOLERANCE = 1e-3
Trial = tuple[Tensor, list[Tensor]]

FORMATS = ("safetensors", "pt2", "onnx")
FOLDER, STEM = "export", "model"


def tensors_in(outputs: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(outputs) if isinstance(leaf, Tensor)]


@contextmanager
def quietly() -> Iterator[None]:
    """The exporters print each stage, and a whole graph when they fail."""
    before, unheard = logging.root.manager.disable, io.StringIO()
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(unheard), redirect_stderr(unheard):
            yield
    finally:
        logging.disable(before)


def to_safetensors(weights: dict[str, Any], description: str) -> bytes:
    """Tied weights are stored under each of their names, so that a plain load_state_dict takes them."""
    tensors = {name: one for name, one in weights.items() if isinstance(one, Tensor)}
    apart = {
        name: one.to_dense().clone(memory_format=torch.contiguous_format) for name, one in tensors.items()
    }
    return safetensors.torch.save(apart, {"format": "pt", KEY: description})


def from_safetensors(content: bytes) -> dict[str, Tensor]:
    return safetensors.torch.load(content)


def traced(model: nn.Module, given: InputSpec) -> ExportedProgram:
    """With any batch size. Rows of whole numbers are taken for text, whose length is free if it can be."""
    dims: Any = Dim
    free = dict.fromkeys(range(1, 1 + len(given.shape)), dims.AUTO) if given.highest is not None else {}
    # An example of one sample would fix the size. torch 2.6 is strict by default, and takes less code then.
    example = given.made_up(2)
    # By the tensor, not by its place: forward may take *inputs.
    shapes = torch.export.ShapesCollection()
    shapes[example] = {0: dims.DYNAMIC, **free}
    return torch.export.export(model, (example,), dynamic_shapes=shapes, strict=False)


def input_shape(program: ExportedProgram) -> list[int | str]:
    """With a name for each size that is free."""
    (name,) = program.graph_signature.user_inputs
    sizes = next(node for node in program.graph.nodes if node.name == name).meta["val"].shape
    # One that tracing has fixed may still be a symbol, which prints as its value.
    return ["batch", *(int(size) if size.isdecimal() else "any" for size in map(str, sizes[1:]))]


def to_pt2(program: ExportedProgram, description: str) -> bytes:
    file = io.BytesIO()
    # They hold this machine's paths, and lines of the user's source. Branches have graphs of their own.
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            for name in "stack_trace", "from_node":
                node.meta.pop(name, None)
    torch.export.save(program, file, extra_files={f"{KEY}.json": description})
    return file.getvalue()


def from_pt2(content: bytes) -> Model:
    model: Model = torch.export.load(io.BytesIO(content)).module()
    return model


def lacking_for_onnx() -> list[str]:
    return [name for name in ONNX_PACKAGES if find_spec(name) is None]


def to_onnx(model: nn.Module, program: ExportedProgram, description: str) -> bytes:
    if sum(one.nbytes for one in program.state_dict.values()) > MOST_ONNX_BYTES:
        raise ValueError("one ONNX file holds at most 2 GB of weights")
    count = len(program.graph_signature.user_outputs)
    names = ["output"] if count == 1 else [f"output_{number}" for number in range(count)]
    proto = _converted(model, program, names)
    graph = proto.graph
    symbol = graph.input[0].type.tensor_type.shape.dim[0].dim_param
    for value in *graph.input, *graph.output, *graph.value_info:
        for size in value.type.tensor_type.shape.dim:
            if symbol and size.dim_param == symbol:
                size.dim_param = "batch"
    for node in graph.node:
        # They hold tracebacks, with this machine's paths.
        del node.metadata_props[:]
    proto.metadata_props.add(key=KEY, value=description)
    return bytes(proto.SerializeToString())


def _converted(model: nn.Module, program: ExportedProgram, names: list[str]) -> Any:
    named: dict[str, Any] = {"input_names": ["input"], "output_names": names}
    if torch.__version__ >= "2.7":
        converted: Any = torch.onnx.export(program, (), dynamo=True, optimize=True, verbose=False, **named)
        return converted.model_proto
    # The newer exporter of torch 2.6 fails with today's onnxscript, and with today's protobuf.
    free = {axis: f"size_{axis}" for axis, size in enumerate(input_shape(program)) if isinstance(size, str)}
    axes = {"input": free, **{name: {0: free[0]} for name in names}}
    file: Any = io.BytesIO()
    torch.onnx.export(model, program.example_inputs[0], file, dynamo=False, dynamic_axes=axes, **named)
    return import_module("onnx").load_from_string(file.getvalue())


def from_onnx(content: bytes) -> Model:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return lambda inputs: [torch.from_numpy(one) for one in session.run(None, {"input": inputs.numpy()})]


def describe(run: TrainedRun, input_shape: list[Any] | None, outputs: int | None) -> dict[str, Any]:
    """`outputs` is their number for a sample, if the model gives one row of them."""
    interface, weights = run.interface, run.weights
    kind = interface.label_kind if outputs is None else meaning_of(run, outputs)
    is_named = kind is not None and outputs is not None
    steps, seen = interface.preprocessing, interface.input
    own = [
        f"Do to the batch what the run's {key} does, if anything."
        for key in code_before_the_model(run.config)
    ]
    return {
        "format": FORMAT,
        "crosstrain": __version__,
        "model": run.record["settings"]["model"]["name"].replace("\\", "/").rpartition("/")[2],
        "step": weights.step,
        "weights_sha256": weights_sha256(weights.tensors),
        "task": kind,
        "classes": names_of(run, outputs or 0) if is_named else list(interface.classes),
        "threshold": run.threshold if kind == "multilabel" else None,
        "input": {"shape": input_shape, "dtype": seen.dtype} if seen and input_shape else None,
        "output": _MEANINGS.get(kind or ""),
        "preprocessing": steps and {**steps.as_record(), "steps": _in_words(steps) + own},
    }


def _in_words(steps: Preprocessing) -> list[str]:
    scaling = "Subtract `mean`, then divide by `std`. Each has one value for all, or one for each"
    batch = "Stack the samples along a new first axis, as float32."
    if steps.kind == "array":
        start = "Take the values of `columns`, in that order" if steps.columns else "Take an array of `shape`"
        return [f"{start}, as float64.", f"{scaling} entry of the sample's first axis.", batch]
    channels, height, width = steps.shape
    ending = [f"{scaling} channel.", batch]
    if channels not in (1, 3):
        return ["Take the uint8 pixels as channels x height x width, as float32.", *ending]
    resampling = f"Image.Resampling.{steps.interpolation.upper()}"
    margins = (
        f"scale = min(w / {width}, h / {height}) * {steps.crop_share}, "
        f"left = max(0, (w - scale * {width}) / 2), top = max(0, (h - scale * {height}) / 2)"
    )
    if steps.crop_mode == "squash":
        margins = f"left = w * (1 - {steps.crop_share}) / 2, top = h * (1 - {steps.crop_share}) / 2"
    padding = f"ImageOps.pad(image, ({width}, {height}), {resampling}, color=`mean`, rounded)"
    deep = "Of an image with over 8 bits, map `levels` to 0 and 255, clip, and round."
    return [
        *[deep] * bool(steps.levels),
        *_OPENING,
        *[padding] * (steps.crop_mode == "border"),
        f"For an image of w x h pixels: {margins}, not rounded.",
        f"image.resize(({width}, {height}), {resampling}, box=(left, top, w - left, h - top))",
        *["Convert it to L."] * (channels == 1),
        "Take the pixels as channels x height x width, as float32, and multiply them by `white` / 255.",
        *ending,
    ]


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
            problem = (
                f"the model refuses {given.dtype} samples of shape {list(given.shape)} ({short_error(error)})"
            )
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
            with quietly():
                self._model, self._program = model, traced(model, given)
        except Exception as error:
            cure = "Its forward must not branch on a tensor's values or the batch size, nor leave torch."
            raise UnavailableError(
                f"torch.export can't trace the model ({short_error(error)}). {cure}"
            ) from None
        shape = input_shape(self._program)
        if "any" in shape:
            sizes = zip(given.shape, shape[1:], strict=True)
            shorter = given._replace(shape=tuple(max(2, n - 1) if free == "any" else n for n, free in sizes))
            with suppress(Exception):
                self._trials.insert(0, (one := shorter.made_up(3), self._outputs(model, one)))
        return shape

    def _outputs(self, model: Model, inputs: Tensor) -> list[Tensor]:
        with torch.no_grad(), seeded(derive_seed(self._run.config.seed, "export")):
            # Copies, as a model may change its input, and use its output's memory again.
            return [one.clone() for one in tensors_in(model(inputs.clone()))]

    def checked(self, name: str) -> Exported:
        description = json.dumps(self.description)
        if name == "safetensors":
            return self._as_safetensors(description)
        if name == "onnx" and (lacking := lacking_for_onnx()):
            cure = f"Run: pip install {' '.join(lacking)}"
            raise UnavailableError(f"that needs the packages of the onnx extra. {cure}")
        if self._program is None:
            raise UnavailableError(self._obstacle)
        write = to_pt2 if name == "pt2" else partial(to_onnx, self._model)
        read = from_pt2 if name == "pt2" else from_onnx
        try:
            with quietly():
                content = write(self._program, description)
        except Exception as error:
            cure = "Take another format, or change the layer that it names."
            raise UnavailableError(f"torch can't convert the model ({short_error(error)}). {cure}") from None
        return Exported(content, self._compared(name, lambda: read(content)))

    def _as_safetensors(self, description: str) -> Exported:
        weights = self._run.weights.tensors
        content = to_safetensors(weights, description)
        stored = from_safetensors(content)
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

    def _compared(self, name: str, load: Callable[[], Model]) -> float:
        try:
            with quietly():
                model = load()
                answers = [self._outputs(model, inputs) for inputs, _ in self._trials]
        except Exception as error:
            raise _failed(name, f"it can't be loaded and run ({short_error(error)})") from None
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


@dataclass(frozen=True)
class Outcome:
    weights: Weights
    files: dict[Path, Exported]
    description: Path


def export(request: InferenceRequest, formats: Sequence[str] = (), output: str | None = None) -> Outcome:
    """With no `formats`: the one that `output` ends in, or else each that this model and machine allow."""
    with opened(request) as run:
        stem, asked = _place(run, formats, output)
        paths = {name: stem.with_name(f"{stem.name}.{name}") for name in (*FORMATS, "json")}
        new_folders = [folder for folder in stem.parents if not os.path.exists(folder)]  # noqa: PTH110
        try:
            for name in *(asked or FORMATS), "json":
                check_output(paths[name], run)
            for name in asked or FORMATS:
                if not (output and paths[name] == local_path(output)):
                    _check_replaceable(paths[name])
            before = _earlier_description(paths["json"])
            exporter = Exporter(run, asked or FORMATS)
            made = _made(exporter, asked)
            text = json.dumps(exporter.description, indent=2, ensure_ascii=False) + "\n"
            contents = {paths[name]: one.content for name, one in made.items()}
            _write_together({**contents, paths["json"]: text.encode("utf-8", "backslashreplace")})
        finally:
            for folder in new_folders:
                with suppress(OSError):
                    folder.rmdir()
        stale = [paths[name].name for name in FORMATS if name not in made and paths[name].exists()]
        if stale and before != exporter.description["weights_sha256"]:
            log.warning("Left from an earlier export, with other weights: %s.", ", ".join(stale))
        return Outcome(run.weights, {paths[name]: one for name, one in made.items()}, paths["json"])


def _place(run: TrainedRun, formats: Sequence[str], output: str | None) -> tuple[Path, list[str]]:
    """The files' path without a suffix, and the formats that must be written."""
    asked = [name for name in FORMATS if name in formats or "all" in formats]
    path = local_path(output) if output else run.folder.path / FOLDER
    suffix = path.suffix.lower().removeprefix(".")
    if not output or output.endswith(("/", "\\")) or os.path.isdir(path):  # noqa: PTH112 - never raises
        return path / STEM, asked
    if suffix in FORMATS:
        if asked and suffix not in asked:
            raise InputError(f"argument --output {output}: does not go with --format {asked[0]}. Change one.")
        return path.with_suffix(""), asked or [suffix]
    if suffix.isalpha():
        cure = "End it in .safetensors, .pt2 or .onnx, or in / for a folder."
        raise InputError(f"argument --output {output}: .{suffix} is no format of export. {cure}")
    return path / STEM, asked


def _check_replaceable(path: Path) -> None:
    """For a name that the user did not type. Published weights are called model.safetensors too."""
    with suppress(OSError):
        if not path.exists() or KEY.encode() in retry_if_locked(path.read_bytes):
            return
    raise _not_an_export(path)


def _not_an_export(path: Path) -> InputError:
    return InputError(
        f"{path}: would be replaced, but no export wrote it. Move it, or name another --output."
    )


def _earlier_description(path: Path) -> str | None:
    """The digest of its weights. The user did not type this name, so a file of theirs must not be lost."""
    if not path.exists():
        return None
    with suppress(OSError, ValueError, TypeError, LookupError):
        if "crosstrain" in (found := json.loads(retry_if_locked(path.read_bytes))):
            return str(found["weights_sha256"])
    raise _not_an_export(path)


def _made(exporter: Exporter, asked: Sequence[str]) -> dict[str, Exported]:
    made, passed_over = {}, dict[str, list[str]]()
    for name in asked or FORMATS:
        try:
            made[name] = exporter.checked(name)
        except UnavailableError as reason:
            if asked:
                others = "Nothing was written. --format safetensors works for any model."
                raise InputError(f"Can't export as {name}: {reason}\n{others}") from None
            passed_over.setdefault(str(reason), []).append(name)
    for why, names in passed_over.items():
        log.warning("Not exported as %s: %s", " or ".join(names), why)
    return made


def _write_together(contents: Mapping[Path, bytes]) -> None:
    """All are on the disk before the first is renamed, so a full disk replaces none."""
    with ExitStack() as renaming:
        for path, content in contents.items():
            file = renaming.enter_context(write_atomically(path))
            try:
                file.write(content)
                file.flush()
            except OSError as error:
                raise write_failure(path, error) from None
