"""Which generators of a stream are left as the user made them, as they decide which samples it holds.

All others are seeded for each epoch, so that shuffles and noise vary.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from framework.loader.checksum import Checksum, checksum_of
from framework.loader.generators import Generators, isolated
from framework.loader.keys import bookmark_globals, global_states, key
from framework.loader.orders import End
from framework.loader.parts import names_in_code
from framework.loader.private_copy import reading_a_copy

FEW_SAMPLES, MOST_SAMPLES, TRIES = 16, 512, 3


class Unseeded(NamedTuple):
    # The state of each, by its path.
    generators: dict[str, Any]
    # The stream seeds the global generators itself.
    keeps_globals: bool = False

    def now(self, dataset: Any) -> "Unseeded":
        """The same generators, as the script may have set them since."""
        states = _generators(dataset).states() if self.generators else {}
        return self._replace(generators={path: states[path] for path in self.generators if path in states})

    def read(self, dataset: Any) -> Iterator[Any]:
        """Whatever is seeded between two samples, the stream finds these as it left them."""
        if not (self.generators or self.keeps_globals):
            yield from dataset
            return
        found, states = _generators(dataset), self.generators
        iterator, rewind = None, None
        while True:
            found.restore(states)
            if rewind:
                rewind()
            iterator = iter(dataset) if iterator is None else iterator
            if (sample := next(iterator, End)) is End:
                return
            states, rewind = found.states(states), bookmark_globals() if self.keeps_globals else None
            yield sample


def find_unseeded(dataset: Any) -> Unseeded:
    """Generators that reading only copies, as Hugging Face's streams do; and globals that it seeds."""
    before = _generators(dataset).states()
    names = names_in_code([("dataset", dataset)])
    may_seed = any(re.search("seed", name, re.IGNORECASE) for name in names)
    # Training reports what is wrong with a stream, and where.
    with suppress(Exception):
        after = _trial(dataset, FEW_SAMPLES, lambda _: None)[1] if before else {}
        unused = {path: state for path, state in before.items() if after.get(path) == state}
        # One that the user's code names, and that decides nothing so far, is drawn from later.
        later = {path for path in unused if re.findall(r"\w+", path)[-1] in names}
        if later and first_samples(dataset, Unseeded(unused), most=FEW_SAMPLES) == first_samples(
            dataset, Unseeded({}), most=FEW_SAMPLES
        ):
            unused = {path: state for path, state in unused.items() if path not in later}
        ends = [_trial(dataset, 1, _seeding(bits))[2] for bits in ((0, 1) if may_seed else ())]
        return Unseeded(unused, keeps_globals=any(one == other for one, other in zip(*ends, strict=True)))
    return Unseeded({})


def with_own_generators(dataset: Any, unseeded: Unseeded) -> Unseeded:
    """And all that the stream holds itself, rather than through a transform."""
    return unseeded._replace(generators=_generators(dataset).stream_states() | unseeded.generators)


def has_own_generators(dataset: Any, unseeded: Unseeded) -> bool:
    """That would be seeded."""
    return with_own_generators(dataset, unseeded) != unseeded


def first_samples(
    dataset: Any, unseeded: Unseeded, bits: int = 0, prepare: Any = None, most: int = MOST_SAMPLES
) -> list[Checksum]:
    """With the stream's own generators seeded by `bits`. `prepare` gets the copy that is read."""

    def seed(generators: Generators) -> None:
        generators.seed(0)
        generators.seed_stream(bits)

    return _trial(dataset, most, seed, unseeded, prepare)[0]


def draws_its_samples(dataset: Any, unseeded: Unseeded) -> bool:
    """Whether seeding its own generators would give other samples, as of a split, not just another order."""
    with suppress(Exception):
        given = first_samples(dataset, with_own_generators(dataset, unseeded))
        return any(_selects(given, first_samples(dataset, unseeded, bits)) for bits in range(TRIES))
    return False


def _selects(given: list[Checksum], seeded: list[Checksum]) -> bool:
    places = {sample: place for place, sample in enumerate(given)}
    common = [(places[sample], place) for place, sample in enumerate(seeded) if sample in places]
    # Draws with replacement are meant to vary. Noise leaves nothing in common, or all of that in its place.
    if len(places) < len(given) or set(seeded) == set(given) or all(one == other for one, other in common):
        return False
    # The start of a longer stream differs under any shuffle, but only a filter keeps the order.
    return len(given) < MOST_SAMPLES or (len(common) > FEW_SAMPLES and common == sorted(common))


def _generators(dataset: Any) -> Generators:
    return Generators([("dataset", dataset)])


def _seeding(bits: int) -> Callable[[Generators], None]:
    return lambda generators: generators.seed(key(bits))


def _trial(
    dataset: Any,
    most: int,
    seed: Callable[[Generators], None],
    unseeded: Unseeded | None = None,
    prepare: Any = None,
) -> tuple[list[Checksum], dict[str, Any], list[Any]]:
    """The first samples of a copy, and the states in which they leave its generators and the global ones."""
    with reading_a_copy(dataset) as private, isolated(generators := _generators(private)):
        seed(generators)
        if prepare:
            prepare(private)
        samples = list(map(checksum_of, islice((unseeded or Unseeded({})).read(private), most)))
        return samples, generators.states(), global_states()
