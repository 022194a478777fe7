"""What a run's model takes and gives. run.json holds it, so that the model can be used without the data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from framework.config.schema import Config
from framework.data.labelled import class_names
from framework.data.preprocessing import Preprocessing
from framework.data.sources import Source

# Its key in run.json.
INTERFACE = "interface"


class Input(NamedTuple):
    # Of one sample.
    shape: tuple[int, ...]
    dtype: str = "float32"
    # Whole numbers may be rows of an embedding, so made-up inputs stay below one that was seen.
    highest: int | None = None

    @classmethod
    def of(cls, batch: Any) -> Self | None:
        if not isinstance(batch, Tensor) or batch.layout is not torch.strided or batch.is_nested:
            return None
        if not batch.ndim or not batch.numel() or batch.is_complex():
            return None
        highest = None if batch.is_floating_point() else int(batch.long().max())
        # Autocast may have halved it on its way, but the weights are whole.
        dtype = torch.float32 if batch.dtype in (torch.float16, torch.bfloat16) else batch.dtype
        return cls(tuple(batch.shape[1:]), str(dtype).removeprefix("torch."), highest)

    @property
    def batch_shape(self) -> str:
        return f"[{', '.join(['samples', *map(str, self.shape)])}]"

    def made_up(self, samples: int) -> Tensor:
        """A batch that is the same every time."""
        generator, shape = torch.Generator().manual_seed(samples), (samples, *self.shape)
        if self.highest is None:
            return torch.randn(shape, generator=generator).to(getattr(torch, self.dtype))
        return torch.randint(max(0, self.highest) + 1, shape, generator=generator).to(
            getattr(torch, self.dtype)
        )


@dataclass(frozen=True)
class Interface:
    # One name for each output, or none if the data names none.
    classes: tuple[str, ...]
    # None for a user's task on a user's data.
    label_kind: str | None
    # None for a callable source, which does its own.
    preprocessing: Preprocessing | None
    # None until the model has been seen to take one tensor.
    input: Input | None

    @classmethod
    def of(cls, config: Config, source: Source) -> Self:
        """No sample is read."""
        facts, task = source.facts, config.task.name
        steps = Preprocessing.from_record(facts["preprocessing"]) if "preprocessing" in facts else None
        classes = tuple(map(str, facts.get("classes") or class_names(source.splits["train"])))
        kind = facts.get("label_kind") if ":" in task else task
        return cls(classes, kind, steps, Input(tuple(steps.shape)) if steps else None)

    def labelled(self, inputs: Tensor, label: int = 0) -> list[tuple[Tensor, Any]]:
        """As the samples of a built-in source, with a made-up label."""
        is_class = self.label_kind == "classification"
        return [
            (one.clone(), label if is_class else torch.full([len(self.classes)], float(label)))
            for one in inputs
        ]

    def as_record(self) -> dict[str, Any]:
        return {
            "classes": list(self.classes),
            "label_kind": self.label_kind,
            "preprocessing": self.preprocessing and self.preprocessing.as_record(),
            "input": self.input and {**self.input._asdict(), "shape": list(self.input.shape)},
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        steps, seen = record["preprocessing"], record["input"]
        return cls(
            tuple(record["classes"]),
            record["label_kind"],
            steps and Preprocessing.from_record(steps),
            seen and Input(tuple(seen["shape"]), seen["dtype"], seen["highest"]),
        )


class FirstCall:
    """Sees what a model is first called with. Reading a sample to find out could change a user's dataset."""

    def __init__(self, model: nn.Module) -> None:
        self.input: Input | None = None
        self._model = model
        self._compiled: Callable[..., Any] | None = vars(model).get("_compiled_call_impl")
        # Unlike a hook, this is outside what torch.compile traces, and a copy of the model leaves it behind.
        vars(model)["_compiled_call_impl"] = self._watch

    def _watch(self, *inputs: Any, **named: Any) -> Any:
        self.stop()
        if len(inputs) == 1 and not named:
            self.input = Input.of(inputs[0])
        return (self._compiled or self._model._call_impl)(*inputs, **named)

    def stop(self) -> None:
        if vars(self._model).get("_compiled_call_impl") == self._watch:
            vars(self._model)["_compiled_call_impl"] = self._compiled
