"""What a built-in model needs to know about the data: some inputs, the number of outputs, and their scale."""

import copy
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, TensorDataset

from framework.data.labelled import class_names, inputs_and_labels, unreadable, whole_of
from framework.data.listing import UnreadableSampleError
from framework.data.samples import Samples
from framework.data.shards import Collate, collated
from framework.host.errors import SettingError
from framework.loader.generators import Generators, isolated
from framework.loader.keys import key, permutation
from framework.loader.private_copy import reading_a_copy

log = logging.getLogger("crosstrain")

# Read from a user's dataset, to find the scale of its targets.
MOST_TARGETS = 1024


class Examples:
    """The same whatever the ranks and batch size, so that every rank builds the same model."""

    def __init__(
        self,
        splits: Mapping[str, Any],
        collate: Collate | None,
        seed: int,
        task: str = "",
        skips: bool = False,
    ) -> None:
        # Training meets these too, and then does as data.on_error says.
        self._passed_over = Exception if skips else UnreadableSampleError
        self._has_rows = task in ("multilabel", "regression")
        self._splits = splits
        self._train = splits["train"]
        self._collate = collate
        self._stream = key(seed, "examples")

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        generators = Generators([("splits", dict(self._splits)), ("collate", self._collate)])
        with isolated(generators):
            generators.seed(self._stream)
            generators.seed_stream(self._stream)
            yield

    def inputs(self, most: int) -> Tensor:
        return self._inputs(most).float()

    def _inputs(self, most: int) -> Tensor:
        with self._seeded():
            inputs = inputs_and_labels(collated(list(self._first(most)), self._collate))[0]
        if not isinstance(inputs, Tensor):
            raise unreadable(f"a {type(inputs).__name__} as inputs")
        return inputs

    def for_a_trial(self, most: int) -> list[Any]:
        """Training samples, read so that training's own stay as they would be. None if that can't be done."""
        samples: list[Any] = []
        reading: Any = nullcontext if isinstance(self._train, Samples) else reading_a_copy
        # Training reports what is wrong with a dataset, and where.
        with suppress(Exception), reading(self._train) as private:
            examples = copy.copy(self)
            examples._train, examples._splits = private, {"train": private}
            with examples._seeded():
                # Copies, as a dataset may fill the same buffer for each.
                samples = list(map(copy.deepcopy, islice(examples._samples(), most)))
            del examples, private
        return samples

    def check_dtype(self) -> None:
        """For inputs that reach a built-in model as they are."""
        dtype = self._inputs(1).dtype
        if dtype == torch.float64 or not dtype.is_floating_point:
            cure = "Convert them with .float()" + (" / 255." if dtype == torch.uint8 else ".")
            raise SettingError("data.source", f"gives {dtype} inputs, not float32. {cure}")

    def targets(self, most: int = MOST_TARGETS) -> Tensor:
        """A row for each training sample: of all of a built-in source, else of `most` of them."""
        if self._collate is None and isinstance(self._train, Samples):
            labels = torch.from_numpy(self._train.labels[self._train.rows])
        else:
            with self._seeded():
                batches = (collated([sample], self._collate) for sample in self._first(most))
                labels = torch.cat([inputs_and_labels(batch)[1] for batch in batches])
        return labels.reshape(len(labels), -1)

    def classes(self) -> int:
        """The number of outputs: of classes, labels or targets."""
        if self._has_rows:
            return self.targets(1).shape[1]
        if names := class_names(self._train):
            return len(names)
        if isinstance(self._train, IterableDataset):
            raise SettingError("model.args.num_classes", "is needed, as a stream's labels can't be counted.")
        # Every split, or a class that only the test set has would end the run at its last moment.
        wholes = {id(whole): whole for whole in map(whole_of, self._splits.values())}.values()
        labels = torch.cat(
            [self._labels(whole) for whole in wholes if not isinstance(whole, IterableDataset)]
        )
        if labels.is_floating_point() or labels.ndim != 1:
            # Soft labels and regression targets have a value for each output.
            return labels[0].numel()
        return int(labels.max()) + 1

    def _labels(self, whole: Any) -> Tensor:
        if type(whole) is TensorDataset and self._collate is None:
            return inputs_and_labels(whole.tensors)[1]
        if len(whole) > 5000:
            log.warning("Reading every sample to count the classes. Set model.args.num_classes to skip this.")
        with self._seeded():
            batches = (collated([one], self._collate) for one in self._readable(whole, range(len(whole))))
            return torch.cat([inputs_and_labels(batch)[1] for batch in batches])

    def _first(self, most: int) -> Iterator[Any]:
        samples = islice(self._samples(), most)
        if (first := next(samples, None)) is None:
            raise SettingError("data.source", "gave no training samples. Check where it looks for them.")
        return chain([first], samples)

    def _samples(self) -> Iterator[Any]:
        if isinstance(self._train, IterableDataset):
            return iter(self._train)
        return self._readable(self._train, permutation(self._stream, len(self._train)))

    def _readable(self, dataset: Any, indices: Iterable[Any]) -> Iterator[Any]:
        fault, found = None, False
        for index in indices:
            try:
                yield dataset[int(index)]
                found = True
            except self._passed_over as error:
                fault = fault or error
        if fault and not found:
            raise fault
