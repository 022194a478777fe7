"""Takes a training stream's places from the loader's batches into checkpoints, and back."""

import io
import pickle
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import torch

from framework.data.stream_reader import SAME_STATE, StreamPlace
from framework.engine.callbacks import Progress
from framework.engine.distributed import Ranks
from framework.engine.model_state import as_plain

# A checkpoint follows the batch that was loaded last, the one before it, or an undone step before that.
_BATCHES_KEPT = 3


class StreamPlaces:
    """The places of this rank's parts after each of the latest batches."""

    def __init__(self) -> None:
        self._after: dict[tuple[int, int], dict[int, StreamPlace]] = {}

    def add(self, epoch: int, position: int, places: Mapping[int, StreamPlace | None]) -> None:
        latest = next(reversed(self._after.values()), {})
        self._after = dict(list(self._after.items())[1 - _BATCHES_KEPT :])
        self._after[epoch, position] = {
            part: replace(place, state=latest[part].state) if place.state == SAME_STATE else place
            for part, place in places.items()
            if place
        }

    def store_in(self, progress: Progress, ranks: Ranks) -> None:
        """All ranks call this together."""
        if own := self._after.get((progress.epoch, progress.position)):
            places = {part: place for theirs in ranks.gather(own) for part, place in theirs.items()}
            progress.stream_places = [_as_stored(places[part]) for part in sorted(places) if ranks.is_main]


def _as_stored(place: StreamPlace) -> dict[str, Any]:
    stored = {name: value for name, value in asdict(place).items() if name != "state"}
    with suppress(Exception):
        # Read as a checkpoint will be, which one value that torch refuses would make useless.
        torch.save(as_plain(pickle.loads(place.state or b""), "state"), file := io.BytesIO())
        stored["state"] = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    return stored


def stored_places(progress: Progress) -> list[StreamPlace]:
    return [
        StreamPlace(**{**one, "state": pickle.dumps(one["state"]) if "state" in one else None})
        for one in progress.stream_places
    ]
