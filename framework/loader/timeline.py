"""Which epoch comes next, how far the current one has got, and both as a state that can be saved."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from framework.host.errors import too_new
from framework.loader.followers import listen_to, scripts_call, stored_epoch, tell
from framework.loader.generators import Generators

FORMAT = 1


@dataclass
class Progress:
    epoch: int
    # Every batch before this one has been delivered; with in_order=False, so have those in `ahead`.
    position: int = 0
    ahead: list[int] = field(default_factory=list)
    errors: int = 0
    # A checksum of the first batch's indices, which shows whether the sampler repeats itself.
    opening: int | None = None
    # The sampler's own generators, as the epoch began and after the latest delivered batch.
    sampler_start: dict[str, Any] = field(default_factory=dict)
    sampler_now: dict[str, Any] = field(default_factory=dict)
    # Of what each shard of a stream has delivered. A state may lack it.
    checksums: dict[str, list[Any]] = field(default_factory=dict)


class Timeline:
    """`follower` is the sampler or stream, if any, that has a set_epoch. A stream's reader calls that."""

    def __init__(self, follower: Any, is_stream: bool) -> None:
        self.follower, self._is_stream = follower, is_stream
        self._next_epoch = 0
        # What the script had said, and the follower had stored, when the next epoch was last set.
        self._heard: tuple[Any, Any] | None = None
        # The pass that gave the latest batch, until it ends.
        self.current: Progress | None = None
        self._loaded: tuple[Progress, int] | None = None
        self._latest: Progress | None = None
        # The sampler's generators after the latest draw, which prefetching puts ahead of the deliveries.
        self.drawn: dict[str, Any] = {}
        # Whether the latest pass counts only once it gives a second batch.
        self._on_trial = False
        listen_to(follower)

    def set_epoch(self, epoch: int) -> None:
        self._next_epoch, self.current, self._on_trial = epoch, None, False
        self._heard = scripts_call(self.follower), stored_epoch(self.follower)

    def skip_to(self, epoch: int) -> None:
        """Never back: Lightning names epoch 0 for every round of predictions, which must not all be alike."""
        self._next_epoch = max(self._next_epoch, epoch)

    def _scripts_epoch(self) -> Any:
        call, stored = scripts_call(self.follower), stored_epoch(self.follower)
        old_call, old_stored = self._heard or (None, 0)
        if call and call != old_call:
            return call[1]
        by_reader = self._is_stream and self._heard
        return stored if not by_reader and hasattr(stored, "__index__") and stored != old_stored else None

    def _was_a_peek(self) -> bool:
        return self._on_trial and self._latest is not None and self._latest.position <= 1

    def _upcoming(self, generators: Generators) -> tuple[Progress, int]:
        """The next pass, and the epoch after it."""
        epoch, chosen = self._next_epoch - self._was_a_peek(), self._scripts_epoch()
        if hasattr(chosen, "__index__"):
            epoch = int(chosen)
        states = generators.states()
        if self._loaded:
            loaded, following = self._loaded
            if loaded.epoch == epoch:
                return replace(loaded, ahead=list(loaded.ahead), checksums=dict(loaded.checksums)), following
            states = loaded.sampler_now
        elif self._latest and states == self.drawn:
            states = self._latest.sampler_now
        return Progress(epoch, sampler_start=states, sampler_now=states), epoch + 1

    def begin(self, generators: Generators, in_step_with_ranks: bool) -> Progress:
        progress, following = self._upcoming(generators)
        generators.restore(progress.sampler_start)
        if not self._is_stream and self._scripts_epoch() is None:
            tell(self.follower, progress.epoch)
        # One rank's look at one batch must not put it an epoch ahead. A row of such looks is the training.
        short = self._latest is not None and self._latest is self.current and self._latest.position <= 1
        self.set_epoch(following)
        self._on_trial = in_step_with_ranks and not short
        self.current = self._latest = progress
        self._loaded = None
        return progress

    def finish(self, progress: Progress) -> None:
        progress.sampler_now = self.drawn
        if progress is self.current:
            self.current, self._on_trial = None, False

    @property
    def resumes_in_mid_epoch(self) -> bool:
        return bool(self._loaded and self._loaded[0].position)

    def state_dict(self, generators: Generators) -> dict[str, Any]:
        progress, following = (self.current, self._next_epoch) if self.current else self._upcoming(generators)
        return {"format": FORMAT, **asdict(progress), "next_epoch": following}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loaded = (
            Progress(**{name: state[name] for name in Progress.__dataclass_fields__ if name in state}),
            state["next_epoch"],
        )
        self.set_epoch(state["epoch"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        listen_to(self.follower)


def check_state(state: Any, layout: Mapping[str, Any]) -> None:
    """`layout` holds what decides the meaning of a position."""
    if not isinstance(state, Mapping) or not isinstance(state.get("format"), int):
        raise ValueError("This is no loader's state. Pass what the loader's state_dict() returned.")
    if state["format"] > FORMAT:
        raise ValueError(f"The loader's state {too_new(state['format'], FORMAT)}")
    needed = *Progress.__dataclass_fields__, "next_epoch", "seed", "layout"
    if missing := [name for name in needed if name not in state and name != "checksums"]:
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
