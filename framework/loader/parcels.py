"""Orders, batches and errors, packed to pass between the main process and a worker."""

import io
import pickle
import traceback
from contextlib import suppress
from types import TracebackType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import cloudpickle
import tblib
from torch import Tensor, UntypedStorage
from torch.storage import TypedStorage

from framework.loader import storages

# Smaller arrays are copied, so that a kept label does not hold on to the memory of its whole batch.
SMALLEST_BUFFER = 2**16
MOST_CHAINED_ERRORS = 8
# Classes that went to workers by value return by number. Unpickled whole, they would replace the methods
# of the user's own class with copies.
_sent_classes: WeakValueDictionary[int, type] = WeakValueDictionary()
_received_classes: dict[int, tuple[int, type]] = {}


def register(classes: list[type]) -> dict[int, type]:
    numbered = {id(kind): kind for kind in classes}
    _sent_classes.update(numbered)
    return numbered


def adopt(numbered: dict[int, type]) -> None:
    """In a worker, what `register` returned."""
    _received_classes.update({id(kind): (number, kind) for number, kind in numbered.items()})


def _sent_class(number: int) -> type:
    return _sent_classes[number]


def pack(value: Any) -> list[memoryview]:
    """The pickle, then the memory of each large array."""
    sink, buffers = io.BytesIO(), list[memoryview]()

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        if not (small := buffer.raw().nbytes < SMALLEST_BUFFER):
            buffers.append(buffer.raw())
        return small

    _Pickler(sink, 5, stays_in_pickle).dump(value)
    return [sink.getbuffer(), *buffers]


def unpack(pieces: list[Any]) -> Any:
    return pickle.loads(pieces[0], buffers=pieces[1:])


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, Tensor) and _is_part_of_more(value):
            # A row of the dataset would take the whole dataset with it.
            own = value.detach().clone().as_subclass(kind).requires_grad_(value.requires_grad)
            vars(own).update(vars(value))
            return storages.reduce_plain(own) if storages.is_plain(own) else own.__reduce_ex__(5)
        if kind is Tensor and storages.is_plain(value):
            return storages.reduce_plain(value)
        if kind is TypedStorage and value._untyped_storage.device.type == "cpu":
            return storages.reduce_typed(value)
        if kind is UntypedStorage:
            return storages.reduce_storage(value, SMALLEST_BUFFER)
        if id(value) in _received_classes:
            return _sent_class, (_received_classes[id(value)][0],)
        # cloudpickle's check that these can be imported takes longer than packing a small batch.
        if getattr(value, "__module__", None) in _OURS and callable(value):
            return NotImplemented
        return super().reducer_override(value)


_OURS = {__name__, storages.__name__, "framework.loader.orders", "framework.loader.reader"}


def _is_part_of_more(tensor: Tensor) -> bool:
    with suppress(RuntimeError):  # sparse, and the like
        return not tensor.is_nested and tensor.untyped_storage().nbytes() > tensor.nbytes
    return False


class Failure(NamedTuple):
    """An error in a form that always pickles, with its traceback and what led to it."""

    kind: type[BaseException]
    whole: bytes | None
    arguments: tuple[Any, ...]
    attributes: dict[str, Any]
    frames: dict[str, Any] | None
    earlier: "Failure | None"
    caused: bool

    @classmethod
    def of(cls, error: BaseException, depth: int = 0) -> "Failure":
        earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        return cls(
            type(error),
            _intact_copy(error),
            error.args if _pickles(error.args) else tuple(map(str, error.args)),
            {name: value for name, value in vars(error).items() if _pickles(value)},
            tblib.Traceback(error.__traceback__).to_dict() if error.__traceback__ else None,
            cls.of(earlier, depth + 1) if earlier and depth < MOST_CHAINED_ERRORS else None,
            error.__cause__ is not None,
        )

    def rebuilt(self) -> BaseException:
        error: BaseException = pickle.loads(self.whole) if self.whole else self._without_its_constructor()
        vars(error).update(self.attributes)
        if self.earlier:
            setattr(error, "__cause__" if self.caused else "__context__", self.earlier.rebuilt())
        frames = tblib.Traceback.from_dict(self.frames).as_traceback() if self.frames else None
        return error.with_traceback(_without_columns(frames))

    def _without_its_constructor(self) -> BaseException:
        try:
            error = self.kind.__new__(self.kind)
        except TypeError:
            return RuntimeError(f"{self.kind.__name__}: {', '.join(map(str, self.arguments))}")
        error.args = self.arguments
        return error


def _without_columns(entry: TracebackType | None) -> TracebackType | None:
    """Those of tblib's frames would put ^^^ under the wrong words."""
    entries, rebuilt = list(traceback.walk_tb(entry)), None
    for frame, line in reversed(entries):
        rebuilt = TracebackType(rebuilt, frame, -1, line)
    return rebuilt


def _intact_copy(error: BaseException) -> bytes | None:
    """None for the many errors that can't be made again from their args, or come out with other words."""
    with suppress(Exception):
        trial = pickle.loads(pickle.dumps(error))
        if type(trial) is type(error) and str(trial) == str(error):
            return pickle.dumps(error)
    return None


def _pickles(value: Any) -> bool:
    try:
        pack(value)
    except Exception:
        return False
    return True
