"""Puts a snapshot's blocks in shared memory: one copy, for all the workers of all loaders."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from framework.host.channel import ALIGNMENT, Segment, aligned
from framework.host.mappings import MappedFile
from framework.loader.snapshot import Snapshot, Token

# Blocks are grouped, since each segment takes file descriptors; but a segment stays while any block does.
SEGMENT_BYTES = 2**26
MOST_SEGMENTS = 16


class InSegment(NamedTuple):
    segment: int
    offset: int
    size: int


@dataclass
class _Place:
    segment: Segment
    offset: int


# A Token stands for memory that the worker got by fork.
Location = InSegment | MappedFile | Token
_places: WeakValueDictionary[Token, _Place] = WeakValueDictionary()


def claim_places(snapshot: Snapshot) -> None:
    """Hold on to the copies that are there already, before their snapshot goes."""
    snapshot.places.update({token: place for token in snapshot.memory if (place := _places.get(token))})


def unshared_bytes(snapshot: Snapshot, inherited: Collection[Token] = ()) -> int:
    return sum(token.size for token in _unshared(snapshot, inherited))


def locate(snapshot: Snapshot, inherited: Collection[Token]) -> tuple[list[Location], list[Segment]]:
    """Where a worker finds each block, and the segments to hand it."""
    for group in _groups(_unshared(snapshot, inherited)):
        segment, offset = Segment(ALIGNMENT + sum(aligned(token.size) for token in group)), ALIGNMENT
        for token in group:
            np.frombuffer(segment.memory, np.uint8, token.size, offset)[:] = snapshot.memory[token]
            _places[token] = snapshot.places[token] = _Place(segment, offset)
            offset += aligned(token.size)
    numbers: dict[Segment, int] = {}
    locations: list[Location] = []
    for block in snapshot.blocks:
        if isinstance(block, Token) and block not in inherited:
            place = snapshot.places[block]
            locations.append(
                InSegment(numbers.setdefault(place.segment, len(numbers)), place.offset, block.size)
            )
        else:
            locations.append(block)
    return locations, list(numbers)


def _unshared(snapshot: Snapshot, inherited: Collection[Token]) -> list[Token]:
    claim_places(snapshot)
    return [token for token in snapshot.memory if token not in snapshot.places and token not in inherited]


def _groups(tokens: list[Token]) -> Iterator[list[Token]]:
    most = max(SEGMENT_BYTES, sum(token.size for token in tokens) // MOST_SEGMENTS)
    group, size = list[Token](), 0
    for token in tokens:
        if group and size + token.size > most:
            yield group
            group, size = [], 0
        group.append(token)
        size += token.size
    if group:
        yield group
