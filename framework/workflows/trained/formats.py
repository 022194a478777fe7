"""Each format of export, to bytes and back. Libraries get no paths: on Windows, some refuse Chinese ones."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from framework.engine.plain import leaves
from framework.workflows.trained.interface import Input

# The description's name in a file's metadata.
KEY = "crosstrain"
ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
# Protocol buffers end at 2 GB.
MOST_ONNX_BYTES = 2**31 - 2**26
Model = Callable[[Tensor], Any]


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


def traced(model: nn.Module, given: Input) -> ExportedProgram:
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
