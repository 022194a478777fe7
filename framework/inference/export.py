"""`crosstrain export`: writes safetensors, .pt2 and ONNX, and checks each against the trained model."""

import io
import json
import logging
import os
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import replace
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
from framework.data.sources.cells import BOOLEANS, ERROR_CELLS, PLACEHOLDERS
from framework.engine.model_state import left_out, tensors_in, weights_sha256, with_frozen
from framework.host.errors import InputError, RunError, short_error
from framework.host.files import local_path, retry_if_locked, write_atomically, write_failure
from framework.inference.load import (
    MODEL_CODE,
    TASK_CODE,
    InferenceRequest,
    TrainedRun,
    UnbuiltTaskError,
    code_before_model,
    open_run,
)
from framework.inference.outputs import check_output, output_kind, output_names
from framework.inference.task_export import export_with_task
from framework.loader.rng import derive_seed, seeded
from framework.models.weights import without_wrappers
from framework.runs.provenance import InputSpec
from framework.runs.resume import Weights

log = logging.getLogger("crosstrain")

_FORMATS = ("safetensors", "pt2", "onnx")
_ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
# Protocol buffers end at 2 GB.
_MAX_ONNX_BYTES = 2**31 - 2**26

# The batch sizes on which an export is checked. Tracing sees a batch of two.
_BATCH_SIZES = (1, 3, 8)
# Relative to the largest output. Other kernels round otherwise, by about a millionth of it.
_TOLERANCE = 1e-3

# The description says how to use the model. It is model.json, and is in each file's metadata under this key.
_METADATA_KEY = "crosstrain"
_DESCRIPTION_FORMAT = 1
_OUTPUT_MEANINGS = {
    "classification": "A logit for each of `classes`. The largest wins, and softmax gives probabilities.",
    "multilabel": "A logit for each of `classes`. A label applies where its sigmoid is `threshold` or more.",
    "regression": "One value for each of `classes`, in the units of the targets.",
}

_Model = Callable[[Tensor], Any]


class ExportedFile(NamedTuple):
    content: bytes
    # The largest difference from the trained model's outputs. None if only the tensors could be compared.
    difference: float | None


class ExportResult(NamedTuple):
    weights: Weights
    files: dict[Path, ExportedFile]
    # None if the task has written a folder of its own.
    description: Path | None
    # The file, if one format was asked for, or else the folder.
    path: Path


class _UnavailableError(Exception):
    """A format that this model or machine does not allow. The message ends with a hint."""


def export(request: InferenceRequest, formats: Sequence[str] = (), output: str | None = None) -> ExportResult:
    """Export in `formats`. By default: what `output` ends in, the task's own, or each that is possible."""
    if unknown := [name for name in formats if name not in ("task", *_FORMATS, "all")]:
        raise InputError(
            f"The format {unknown[0]} is not known. Choose from: task, {', '.join(_FORMATS)}, all."
        )
    if "task" in formats and len(set(formats)) > 1:
        raise InputError("argument --format task: writes a folder of its own. Export the others separately.")
    is_file = (output or "").lower().endswith(tuple(f".{name}" for name in _FORMATS))
    tries_task = "task" in formats or not (formats or is_file)
    with open_run(request, TASK_CODE if tries_task else MODEL_CODE) as run:
        if tries_task and (built := _build_for_task(run, is_required=bool(formats))):
            folder = local_path(output) if output else run.folder.path / "export" / "model"
            with _removing_empty_parents(folder):
                export_with_task(run, _as_trained(run, built[0]), built[1], folder)
            return ExportResult(run.weights, {}, None, folder)
        return _export_files(run, formats, output)


def _build_for_task(run: TrainedRun, is_required: bool) -> tuple[nn.Module, Any] | None:
    try:
        built = run.build_if_task_has("export", torch.device("cpu"))
    except UnbuiltTaskError as error:
        if is_required:
            raise error.cause from None
        log.warning("If the run's task has an export(), it is not used: %s", error)
        return None
    if is_required and not built:
        hint = "Give it a method export(model, folder), or take another format."
        raise InputError(f"argument --format task: the run's task has no export of its own. {hint}")
    return built


def _as_trained(run: TrainedRun, model: nn.Module) -> nn.Module:
    """With the run's weights, in the types that they were trained in."""
    precision = (run.weights.settings or {}).get("training", {}).get("precision", "auto")
    return run.with_weights(model, "fp32" if precision == "auto" else precision)


@contextmanager
def _removing_empty_parents(path: Path) -> Iterator[None]:
    """The folders that are made for `path` are empty if nothing was written."""
    new_folders = [folder for folder in path.parents if not os.path.exists(folder)]  # noqa: PTH110
    try:
        yield
    finally:
        for folder in new_folders:
            with suppress(OSError):
                folder.rmdir()


def _export_files(run: TrainedRun, formats: Sequence[str], output: str | None) -> ExportResult:
    stem, required = _parse_output(run, formats, output)
    wanted = required or _FORMATS
    paths = {name: stem.with_name(f"{stem.name}.{name}") for name in (*_FORMATS, "json")}
    with _removing_empty_parents(stem):
        for name in *wanted, "json":
            check_output(paths[name], run)
        for name in wanted:
            if not (output and paths[name] == local_path(output)):
                _check_replaceable(paths[name])
        earlier_digest = _earlier_digest(paths["json"])
        if left_out(tensors := run.weights.tensors):
            model = _as_trained(run, run.build()[0])
            run.weights = replace(run.weights, tensors=with_frozen(without_wrappers(tensors, model), model))
        exporter = _Exporter(run, wanted)
        files = {paths[name]: file for name, file in _convert_all(exporter, required).items()}
        text = json.dumps(exporter.description, indent=2, ensure_ascii=False) + "\n"
        contents = {path: file.content for path, file in files.items()}
        _write_together({**contents, paths["json"]: text.encode("utf-8", "backslashreplace")})
    stale = [paths[name].name for name in _FORMATS if paths[name] not in files and paths[name].exists()]
    if stale and earlier_digest != exporter.description["weights_sha256"]:
        log.warning("Left from an earlier export, with other weights: %s.", ", ".join(stale))
    path = paths[required[0]] if len(required) == 1 else stem.parent
    return ExportResult(run.weights, files, paths["json"], path)


def _parse_output(run: TrainedRun, formats: Sequence[str], output: str | None) -> tuple[Path, list[str]]:
    """The files' path without a suffix, and the formats that must be written."""
    required = [name for name in _FORMATS if name in formats or "all" in formats]
    path = local_path(output) if output else run.folder.path / "export"
    suffix = path.suffix.lower().removeprefix(".")
    is_folder = not output or output.endswith(("/", "\\")) or os.path.isdir(path)  # noqa: PTH112 - never raises
    if suffix in _FORMATS and not is_folder:
        if required and suffix not in required:
            problem = f"does not go with --format {required[0]}"
            raise InputError(f"argument --output {output}: {problem}. Change one.")
        return path.with_suffix(""), required or [suffix]
    if suffix.isalpha() and not is_folder:
        hint = "End it in .safetensors, .pt2 or .onnx, or in / for a folder."
        raise InputError(f"argument --output {output}: .{suffix} is no format of export. {hint}")
    return path / "model", required


def _check_replaceable(path: Path) -> None:
    """For a name that the user did not type: published weights are called model.safetensors too."""
    with suppress(OSError):
        if not path.exists() or _METADATA_KEY.encode() in retry_if_locked(path.read_bytes):
            return
    raise _not_an_export(path)


def _earlier_digest(description: Path) -> str | None:
    """The digest of an earlier export's weights. A file of the user's with that name is refused."""
    if not description.exists():
        return None
    with suppress(OSError, ValueError, TypeError, LookupError):
        if "crosstrain" in (found := json.loads(retry_if_locked(description.read_bytes))):
            return str(found["weights_sha256"])
    raise _not_an_export(description)


def _not_an_export(path: Path) -> InputError:
    return InputError(f"{path}: would be replaced, but no export wrote it. Move it, or change --output.")


def _convert_all(exporter: "_Exporter", required: Sequence[str]) -> dict[str, ExportedFile]:
    files, skipped = {}, dict[str, list[str]]()
    for name in required or _FORMATS:
        try:
            files[name] = exporter.convert(name)
        except _UnavailableError as error:
            if required:
                hint = "Nothing was written. --format safetensors works for any model."
                raise InputError(f"Can't export as {name}: {error}\n{hint}") from None
            skipped.setdefault(str(error), []).append(name)
    for reason, names in skipped.items():
        log.warning("Not exported as %s: %s", " or ".join(names), reason)
    return files


def _write_together(contents: Mapping[Path, bytes]) -> None:
    """Write all files before the first is renamed into place, so that a full disk replaces none."""
    with ExitStack() as renames:
        for path, content in contents.items():
            file = renames.enter_context(write_atomically(path))
            try:
                file.write(content)
                file.flush()
            except OSError as error:
                raise write_failure(path, error) from None


class _Exporter:
    """Converts a run's model, loads each result again, and compares its outputs with the model's."""

    def __init__(self, run: TrainedRun, wanted: Sequence[str]) -> None:
        self._run = run
        # Batches of random inputs, each with the trained model's outputs. Empty if it can't be run.
        self._references: list[tuple[Tensor, list[Tensor]]] = []
        self._program: ExportedProgram | None = None
        self._why_no_program = ""
        shape = None
        try:
            self._model, spec = self._run_model()
            if list(wanted) != ["safetensors"]:
                self._check_inputs_unchanged()
            shape = ["batch", *spec.shape]
            if {"pt2", "onnx"} & set(wanted):
                shape = self._trace(spec)
        except _UnavailableError as error:
            self._why_no_program = str(error)
        outputs = self._references[-1][1] if self._references else []
        is_one_row = len(outputs) == 1 and outputs[0].ndim in (1, 2) and len(outputs[0]) == _BATCH_SIZES[-1]
        self.description = _describe(run, shape, outputs[0][0].numel() if is_one_row else None)

    def convert(self, name: str) -> ExportedFile:
        description = json.dumps(self.description)
        if name == "safetensors":
            return self._convert_weights(description)
        if name == "onnx" and (missing := [package for package in _ONNX_PACKAGES if not find_spec(package)]):
            hint = f"Run: pip install {' '.join(missing)}"
            raise _UnavailableError(f"that needs the packages of the onnx extra. {hint}")
        if self._program is None:
            raise _UnavailableError(self._why_no_program)
        try:
            with _silenced():
                if name == "pt2":
                    content, load = _to_pt2(self._program, description), _load_pt2
                else:
                    content, load = _to_onnx(self._model, self._program, description), _load_onnx
        except Exception as error:
            hint = "Take another format, or change the layer that it names."
            raise _UnavailableError(f"torch can't convert the model ({short_error(error)}). {hint}") from None
        return ExportedFile(content, self._compare(name, lambda: load(content)))

    def _run_model(self) -> tuple[nn.Module, InputSpec]:
        """Build the trained model, and compute the reference outputs."""
        spec = self._run.signature.input
        hint = (
            "so its inputs can't be told. Export it in the task's export(model, folder), with torch.export."
        )
        if spec is None:
            raise _UnavailableError(f"training never called the model with just one tensor, {hint}")
        try:
            model = self._run.model()
        except InputError as error:
            raise _UnavailableError(f"the model can't be built.\n{error}") from None
        try:
            batches = map(spec.random_batch, _BATCH_SIZES)
            self._references = [(inputs, self._forward(model, inputs)) for inputs in batches]
        except Exception as error:
            problem = f"the model refuses {spec.dtype} samples of shape {list(spec.shape)}"
            raise _UnavailableError(f"{problem} ({short_error(error)}), {hint}") from None
        return model, spec

    def _check_inputs_unchanged(self) -> None:
        transform = self._run.input_transform(self._model, torch.device("cpu"))
        if transform and transform.changes_inputs:
            keys = " or ".join(code_before_model(self._run.config))
            problem = f"The run's {keys} changes the inputs, and an export would not"
            hint = "Move that into the model's forward; or take the weights alone, with --format safetensors."
            raise InputError(f"{problem}. Nothing was written. {hint}")

    def _trace(self, spec: InputSpec) -> list[Any]:
        """Trace the model, and return the shape of the program's input."""
        try:
            with _silenced():
                self._program = trace(self._model, spec)
        except Exception as error:
            problem = f"torch.export can't trace the model ({short_error(error)})"
            hint = "Its forward must not branch on a tensor's values or the batch size, nor leave torch."
            raise _UnavailableError(f"{problem}. {hint}") from None
        shape = input_shape(self._program)
        if "any" in shape:
            # Check another length too, if the model takes it.
            sizes = zip(spec.shape, shape[1:], strict=True)
            shorter = spec._replace(shape=tuple(max(2, n - 1) if size == "any" else n for n, size in sizes))
            with suppress(Exception):
                inputs = shorter.random_batch(3)
                self._references.insert(0, (inputs, self._forward(self._model, inputs)))
        return shape

    def _convert_weights(self, description: str) -> ExportedFile:
        weights = self._run.weights.tensors
        content = to_safetensors(weights, description)
        stored = safetensors.torch.load(content)
        if weights_sha256(stored) != weights_sha256(weights):
            raise _check_failed("safetensors", "its tensors are not those of the checkpoint")
        if others := [name for name in weights if name not in stored]:
            log.warning("safetensors holds tensors alone, so it leaves out: %s.", ", ".join(others))

        def load() -> nn.Module:
            model, _ = self._run.build()
            state = OrderedDict(stored)
            # Some layers refuse to load without a version, which model.weights supplies in this way.
            vars(state)["_metadata"] = getattr(model.state_dict(), "_metadata", {})
            model.load_state_dict(state, strict=False)
            model.eval()
            return model

        return ExportedFile(content, self._compare("safetensors", load) if self._references else None)

    def _forward(self, model: _Model, inputs: Tensor) -> list[Tensor]:
        with torch.no_grad(), seeded(derive_seed(self._run.config.seed, "export")):
            # Copies, as a model may change its input, and use its output's memory again.
            return [output.clone() for output in tensors_in(model(inputs.clone()))]

    def _compare(self, name: str, load: Callable[[], _Model]) -> float:
        """Return the largest difference from the reference outputs. Raise if it is too large."""
        try:
            with _silenced():
                model = load()
                results = [self._forward(model, inputs) for inputs, _ in self._references]
        except Exception as error:
            raise _check_failed(name, f"it can't be loaded and run ({short_error(error)})") from None
        largest = 0.0
        for (inputs, expected), found in zip(self._references, results, strict=True):
            case = f"for a batch of {len(inputs)}"
            if [output.shape for output in found] != [output.shape for output in expected]:
                raise _check_failed(name, f"{case}, its outputs have another shape than the trained model's")
            for theirs, ours in zip(found, expected, strict=True):
                difference, scale = _distance(theirs.double(), ours.double())
                if not difference <= _TOLERANCE * scale + 1e-6:
                    problem = f"outputs of up to {scale:.3g} are off by {difference:.3g}"
                    raise _check_failed(name, f"{case}, {problem}")
                largest = max(largest, difference)
        return largest


def _distance(found: Tensor, expected: Tensor) -> tuple[float, float]:
    """The largest difference, and the largest finite output. A mask of -inf must be the same in both."""
    if not expected.numel():
        return 0.0, 0.0
    is_equal = (found == expected) | (found.isnan() & expected.isnan())
    sizes = torch.where(expected.isfinite(), expected.abs(), 0)
    return float(torch.where(is_equal, 0, (found - expected).abs()).max()), float(sizes.max())


def _check_failed(name: str, problem: str) -> RunError:
    hint = "The model may draw random numbers in eval mode, or keep state between calls."
    return RunError(f"The {name} export failed its check: {problem}. Nothing was written.\n{hint}")


@contextmanager
def _silenced() -> Iterator[None]:
    """torch's exporters print each stage, and a whole graph when they fail."""
    before, sink = logging.root.manager.disable, io.StringIO()
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(sink), redirect_stderr(sink):
            yield
    finally:
        logging.disable(before)


# The formats


def to_safetensors(weights: dict[str, Any], description: str) -> bytes:
    """Tied weights are stored under each of their names, so that a plain load_state_dict takes them."""
    tensors = {
        name: value.to_dense().clone(memory_format=torch.contiguous_format)
        for name, value in weights.items()
        if isinstance(value, Tensor)
    }
    return safetensors.torch.save(tensors, {"format": "pt", _METADATA_KEY: description})


def trace(model: nn.Module, spec: InputSpec) -> ExportedProgram:
    """torch.export with a dynamic batch size. Integers are taken for text, of any length if possible."""
    dims: Any = Dim
    lengths = dict.fromkeys(range(1, 1 + len(spec.shape)), dims.AUTO) if spec.highest is not None else {}
    # An example of one sample would fix the size.
    example = spec.random_batch(2)
    # By the tensor, not by its position: forward may take *inputs.
    shapes = torch.export.ShapesCollection()
    shapes[example] = {0: dims.DYNAMIC, **lengths}
    # torch 2.6 is strict by default, and accepts fewer models then.
    return torch.export.export(model, (example,), dynamic_shapes=shapes, strict=False)


def input_shape(program: ExportedProgram) -> list[int | str]:
    """The shape of the program's input, with "batch" or "any" for a dynamic size."""
    (name,) = program.graph_signature.user_inputs
    sizes = next(node for node in program.graph.nodes if node.name == name).meta["val"].shape
    # One that tracing has fixed may still be a symbol, which prints as its value.
    return ["batch", *(int(size) if size.isdecimal() else "any" for size in map(str, sizes[1:]))]


def _to_pt2(program: ExportedProgram, description: str) -> bytes:
    # Nodes hold this machine's paths, and lines of the user's source. Branches have graphs of their own.
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            for name in "stack_trace", "from_node":
                node.meta.pop(name, None)
    file = io.BytesIO()
    torch.export.save(program, file, extra_files={f"{_METADATA_KEY}.json": description})
    return file.getvalue()


def _load_pt2(content: bytes) -> _Model:
    model: _Model = torch.export.load(io.BytesIO(content)).module()
    return model


def _to_onnx(model: nn.Module, program: ExportedProgram, description: str) -> bytes:
    if sum(tensor.nbytes for tensor in program.state_dict.values()) > _MAX_ONNX_BYTES:
        raise ValueError("one ONNX file holds at most 2 GB of weights")
    proto = _onnx_proto(model, program)
    graph = proto.graph
    batch_symbol = graph.input[0].type.tensor_type.shape.dim[0].dim_param
    for value in *graph.input, *graph.output, *graph.value_info:
        for size in value.type.tensor_type.shape.dim:
            if batch_symbol and size.dim_param == batch_symbol:
                size.dim_param = "batch"
    for node in graph.node:
        # They hold tracebacks, with this machine's paths.
        del node.metadata_props[:]
    proto.metadata_props.add(key=_METADATA_KEY, value=description)
    return bytes(proto.SerializeToString())


def _onnx_proto(model: nn.Module, program: ExportedProgram) -> Any:
    count = len(program.graph_signature.user_outputs)
    outputs = ["output"] if count == 1 else [f"output_{index}" for index in range(count)]
    names: dict[str, Any] = {"input_names": ["input"], "output_names": outputs}
    if torch.__version__ >= "2.7":
        converted: Any = torch.onnx.export(program, (), dynamo=True, optimize=True, verbose=False, **names)
        return converted.model_proto
    # The newer exporter of torch 2.6 fails with today's onnxscript, and with today's protobuf.
    shape = input_shape(program)
    dynamic = {axis: f"size_{axis}" for axis, size in enumerate(shape) if isinstance(size, str)}
    axes = {"input": dynamic, **{name: {0: dynamic[0]} for name in outputs}}
    file: Any = io.BytesIO()
    torch.onnx.export(model, program.example_inputs[0], file, dynamo=False, dynamic_axes=axes, **names)
    return import_module("onnx").load_from_string(file.getvalue())


def _load_onnx(content: bytes) -> _Model:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return lambda inputs: [torch.from_numpy(array) for array in session.run(None, {"input": inputs.numpy()})]


# The description


def _describe(run: TrainedRun, shape: list[Any] | None, outputs: int | None) -> dict[str, Any]:
    """`shape` is the input's. `outputs` is their number for a sample, if the model gives one row of them."""
    signature, weights = run.signature, run.weights
    kind = signature.label_kind if outputs is None else output_kind(run, outputs)
    preprocessing = None
    if signature.preprocessing:
        steps = _preprocessing_steps(signature.preprocessing)
        for key in code_before_model(run.config):
            steps.append(f"Do to the batch what the run's {key} does, if anything.")
        preprocessing = {**signature.preprocessing.as_record(), "steps": steps}
    return {
        "format": _DESCRIPTION_FORMAT,
        "crosstrain": __version__,
        "model": run.record["settings"]["model"]["name"].replace("\\", "/").rpartition("/")[2],
        "step": weights.step,
        "weights_sha256": weights_sha256(weights.tensors),
        "task": kind,
        "classes": list(signature.classes) if kind is None or outputs is None else output_names(run, outputs),
        "threshold": run.threshold if kind == "multilabel" else None,
        "input": {"shape": shape, "dtype": signature.input.dtype} if signature.input and shape else None,
        "output": _OUTPUT_MEANINGS.get(kind or ""),
        "preprocessing": preprocessing,
    }


def _preprocessing_steps(preprocessing: Preprocessing) -> list[str]:
    """The preprocessing in words, for someone who repeats it without Crosstrain."""
    scale = "Subtract `mean`, then divide by `std`. Each has one value for all, or one for each"
    stack = "Stack the samples along a new first axis, as float32."
    if preprocessing.kind == "array":
        return [*_array_steps(preprocessing), f"{scale} entry of the sample's first axis.", stack]
    channels, height, width = preprocessing.shape
    ending = [f"{scale} channel.", stack]
    if channels not in (1, 3):
        return ["Take the uint8 pixels as channels x height x width, as float32.", *ending]
    resampling, crop = f"Image.Resampling.{preprocessing.interpolation.upper()}", preprocessing.crop_share
    margins = (
        f"scale = min(w / {width}, h / {height}) * {crop}, "
        f"left = max(0, (w - scale * {width}) / 2), top = max(0, (h - scale * {height}) / 2)"
    )
    if preprocessing.crop_mode == "squash":
        margins = f"left = w * (1 - {crop}) / 2, top = h * (1 - {crop}) / 2"
    pad = f"ImageOps.pad(image, ({width}, {height}), {resampling}, color=`mean`, rounded)"
    map_levels = "Of an image with over 8 bits, map `levels` to 0 and 255, clip, and round."
    return [
        *[map_levels] * bool(preprocessing.levels),
        "Open the file with Pillow, and turn it upright by its EXIF orientation (ImageOps.exif_transpose).",
        "Divide 16-bit grey by 257, and round. Convert CMYK to sRGB by its ICC profile, if it has one.",
        "If it has transparency, convert it to RGBA and paste it, through its alpha, on a white RGB image.",
        "Convert it to RGB.",
        *[pad] * (preprocessing.crop_mode == "border"),
        f"For an image of w x h pixels: {margins}, not rounded.",
        f"image.resize(({width}, {height}), {resampling}, box=(left, top, w - left, h - top))",
        *["Convert it to L."] * (channels == 1),
        "Take the pixels as channels x height x width, as float32, and multiply them by `white` / 255.",
        *ending,
    ]


def _array_steps(preprocessing: Preprocessing) -> list[str]:
    if not preprocessing.columns:
        return ["Take an array of `shape`, as float64."]
    gaps = ", ".join(sorted((ERROR_CELLS | PLACEHOLDERS) - {""}))
    reading = (
        f"Strip each cell of spaces. It is a gap if it is empty or, in lower case, one of: {gaps}. "
        f"Among numbers, in lower case: {', '.join(map(' is '.join, BOOLEANS.items()))}."
    )
    if not preprocessing.features:
        return [reading, "Take the values of `columns`, in that order, as float64. A gap becomes its `mean`."]
    spelling = (
        "Among `categories`, none is no gap. Write true and false in lower case, a number with a point for a "
        "comma and without a final .0 or .00, and other text in Unicode's NFC, with single spaces."
    )
    return [
        reading,
        *[spelling] * bool(preprocessing.categorical),
        "Make one row of float64: for each of `features` in turn, take the cell of its `column`, and append "
        "what the next three steps say.",
        "If `fill` is not null: the cell's number, or `fill` for a gap.",
        "For each of `categories`, if it has any: 1 if the cell is that category, or else 0.",
        "If `marks_gaps`: 1 for a gap, or else 0.",
    ]
