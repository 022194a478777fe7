"""Which epoch comes next, how far the current one has got, and both as a state that can be saved."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from torch.utils.data import DistributedSampler

from framework.loader.generators import Generators

FORMAT = 1
_EPOCH_NAMES = ("epoch", "_epoch", "current_epoch", "_current_epoch")


@dataclass
class Progress:
    epoch: int
    # Every batch before this one has been delivered; with in_order=False, so have those in `ahead`.
    position: int = 0
    ahead: list[int] = field(default_factory=list)
    errors: int = 0
    # The sampler's own generators, as the epoch began and after the latest delivered batch.
    sampler_start: dict[str, Any] = field(default_factory=dict)
    sampler_now: dict[str, Any] = field(default_factory=dict)


class _OurEpoch(int):
    """Shows that the script has not called set_epoch since we did, even with the same number."""

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


class Timeline:
    """`follower` is the sampler or stream, if any, whose set_epoch must be called for each pass."""

    def __init__(self, follower: Any) -> None:
        self._follower = follower
        self._told: Any = 0
        self._next_epoch = 0
        self._current: Progress | None = None
        self._loaded: Progress | None = None
        # The sampler's generators after the latest draw, which prefetching puts ahead of the deliveries.
        self.drawn: dict[str, Any] = {}
        self._delivered: Progress | None = None

    def set_epoch(self, epoch: int) -> None:
        self._next_epoch, self._current, self._told = epoch, None, self._followers_epoch()

    def skip_to(self, epoch: int) -> None:
        """Never back: Lightning names epoch 0 for every round of predictions, which must not all be alike."""
        self._next_epoch = max(self._next_epoch, epoch)

    def _followers_epoch(self) -> Any:
        return next((getattr(self._follower, n) for n in _EPOCH_NAMES if hasattr(self._follower, n)), 0)

    def _upcoming(self, generators: Generators) -> Progress:
        theirs, epoch = self._followers_epoch(), self._next_epoch
        # A script that calls the sampler's set_epoch itself has the last word.
        touched = theirs is not self._told if isinstance(self._told, _OurEpoch) else theirs != self._told
        if touched and hasattr(theirs, "__index__"):
            epoch = int(theirs)
        loaded, states = self._loaded, generators.states()
        if loaded and loaded.epoch == epoch:
            return replace(loaded, ahead=list(loaded.ahead))
        if loaded:
            states = loaded.sampler_now
        elif self._delivered and states == self.drawn:
            states = self._delivered.sampler_now
        return Progress(epoch, sampler_start=states, sampler_now=states)

    def begin(self, generators: Generators) -> Progress:
        progress = self._upcoming(generators)
        generators.restore(progress.sampler_start)
        if self._follower is not None:
            only_stores = getattr(type(self._follower), "set_epoch", None) is DistributedSampler.set_epoch
            self._follower.set_epoch(_OurEpoch(progress.epoch) if only_stores else progress.epoch)
        self.set_epoch(progress.epoch + 1)
        self._current = self._delivered = progress
        self._loaded = None
        return progress

    def finish(self, progress: Progress) -> None:
        progress.sampler_now = self.drawn
        if progress is self._current:
            self._current = None

    @property
    def resumes_in_mid_epoch(self) -> bool:
        return bool(self._loaded and self._loaded.position)

    def state_dict(self, generators: Generators) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self._current or self._upcoming(generators))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loaded = Progress(**{name: state[name] for name in Progress.__dataclass_fields__})
        self.set_epoch(self._loaded.epoch)


def check_state(state: Any, layout: Mapping[str, Any]) -> None:
    """`layout` holds what decides the meaning of a position."""
    if not isinstance(state, Mapping) or not isinstance(state.get("format"), int):
        raise ValueError("This is no loader's state. Pass what the loader's state_dict() returned.")
    if state["format"] > FORMAT:
        problem = f"The loader's state has format {state['format']}, but this Crosstrain reads up to {FORMAT}"
        raise ValueError(f"{problem}. Upgrade Crosstrain.")
    if missing := [name for name in (*Progress.__dataclass_fields__, "seed", "layout") if name not in state]:
        raise ValueError(
            f"The loader's state lacks {', '.join(missing)}. Pass all that state_dict() returned."
        )
    saved = state["layout"]
    changes = [
        f"{name} was {saved[name]}, and is {layout[name]}" for name in saved if saved[name] != layout[name]
    ]
    if changes and (state["position"] or state["ahead"]):
        afresh = f"seed={state['seed']} and set_epoch({state['epoch']})"
        cure = f"Restore that, or start the epoch again with {afresh}."
        raise ValueError(f"The loader can't resume in mid-epoch: {'; '.join(changes)}. {cure}")
