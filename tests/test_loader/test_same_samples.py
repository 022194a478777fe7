"""No sample is lost, repeated or changed by workers, seeding or a resume, and no split moves."""

import copy
import gc
import importlib
import random
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from framework.data.streams import protect_stream_splits
from framework.host.errors import is_users_file
from framework.loader.epochs import call_set_epoch
from framework.loader.rng import Generators
from jobs_support import killed, settings
from loading import Calls, epochs, first_time, flat, from_workers, load, with_pid
from support import quick_config, run, write
from using import refusal


def divides(dataset, index):
    return dataset.images[index].div_(255)


def in_numpy(dataset, index):
    image = dataset.array[index]
    image[np.random.randint(len(image))] = 0
    return image


def replaces(dataset, index):
    row = dataset.rows[index]
    row["x"] = row["x"] * 2
    return row


def counts(dataset, _):
    dataset.calls += 1
    return dataset.calls


def holding(function):
    rows = [{"x": n + 1} for n in range(300)]
    return Calls(
        function, 300, images=torch.ones(300, 9), array=np.ones((300, 99)), rows=rows, calls=0, cache={}
    )


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("function", "name"), [(divides, "images"), (in_numpy, "array"), (replaces, "rows"), (counts, "calls")]
)
def test_a_dataset_that_changes_itself_is_refused_by_the_attribute(function, name, workers):
    dataset = Subset(ConcatDataset([range(5), holding(function)]), range(100, 200))
    with pytest.raises(ValueError, match=rf"changes dataset.dataset.datasets\[1\].{name}"):
        list(load(dataset, workers=workers))


def pads(samples):
    longest = max(map(len, samples))
    for sample in samples:
        sample += [0] * (longest - len(sample))
    return torch.tensor(samples)


def converts(samples):
    for sample in samples:
        sample["x"] = torch.as_tensor(sample["x"])
    return [int(sample["x"]) for sample in samples]


def test_so_is_one_that_its_collate_changes_unless_that_changes_nothing_again():
    with pytest.raises(ValueError, match=r"collating sample \d+ changes dataset\["):
        list(load([[1] * (9 - n % 8) for n in range(64)], workers=0, collate_fn=pads))
    assert flat(load([{"x": n} for n in range(64)], workers=0, collate_fn=converts)) == list(range(64))


class Together:
    def __init__(self):
        self.values = torch.ones(64)

    def __len__(self):
        return 64

    def __getitems__(self, indices):
        return [self.values[index].div_(2 if index % 8 == 7 else 1) for index in indices]


def test_so_is_one_that_changes_a_few_samples_as_it_reads_a_batch():
    with pytest.raises(ValueError, match=r"sample 7 changes dataset.values"):
        list(load(Together(), 8, workers=0))


def test_a_run_refuses_it_too():
    assert "changes dataset.inputs[" in refusal("train", quick_config(), *settings(kind="Dividing"))


def test_a_cache_and_a_counter_that_change_no_sample_are_no_fault():
    def cached(dataset, index):
        dataset.calls += 1
        dataset.array[index] = index
        return dataset.cache.setdefault(index, index) + random.random()

    assert epochs(load(holding(cached), workers=0)) == epochs(load(holding(cached), workers=1))


DATA_MODULE = """
    import numpy as np
    import settings

    class Scaled:
        offset = 0

        def __len__(self):
            return 8

        def __getitem__(self, index):
            return index * settings.SCALE + settings.MORE["shift"] + self.offset

    class Looked(Scaled):
        def __getitem__(self, index):
            return int(settings.TABLE[index])
"""


@pytest.fixture
def modules():
    write("settings.py", "import numpy as np\nSCALE, MORE, TABLE = 1, {'shift': 0}, np.zeros(9999)")
    write("scaled.py", DATA_MODULE)
    sys.path.insert(0, str(write("here").parent.absolute()))
    return importlib.import_module("settings"), importlib.import_module("scaled")


@pytest.mark.windows
def test_spawned_workers_get_what_the_script_has_set_in_its_modules(modules):
    settings, scaled = modules
    loader = load(scaled.Scaled(), 8, 1, "spawn", collate_fn=with_pid)
    for scale in 2, 3:
        settings.SCALE, settings.MORE["shift"], scaled.Scaled.offset = scale, 100, 1000
        assert from_workers(loader) == [[1100 + scale * index for index in range(8)]]


def test_a_global_that_is_not_sent_is_found_by_comparing_a_batch(modules):
    settings, scaled = modules
    settings.TABLE += 7
    with pytest.warns(UserWarning, match="is 7 here and 0 in the worker. .* its own TABLE"):
        assert flat(load(scaled.Looked(), 2, 1, "spawn")) == [7] * 8


class Split(IterableDataset):
    """A quarter of 64 numbers, or the others."""

    def __init__(self, held_out):
        self.held_out, self.generator, self.epoch = held_out, np.random.default_rng(3), 0

    def cut(self, order):
        return iter(map(int, order[:16] if self.held_out else order[16:]))


class CopiesItsGenerator(Split):
    """As Hugging Face's shuffle does."""

    def __iter__(self):
        return self.cut(copy.deepcopy(self.generator).permutation(64))


class Shuffles(Split):
    def __iter__(self):
        return self.cut(self.generator.permutation(64))


class Filters(Split):
    def __iter__(self):
        return (n for n in range(2000) if (self.generator.random() < 0.25) == self.held_out)


class SeedsGlobals(Split):
    def __iter__(self):
        random.seed(0)
        return (n for n in range(64) if (random.random() < 0.25) == self.held_out)


class ByEpoch(Split):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return self.cut(np.random.default_rng(self.epoch).permutation(64))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [CopiesItsGenerator, Shuffles, Filters, SeedsGlobals])
def test_the_loader_keeps_a_streams_splits_apart(kind, workers):
    loaders = [load(kind(held_out), workers=workers, seed=held_out + 1) for held_out in (False, True)]
    for held_out, loader in enumerate(loaders):
        assert list(map(flat, epochs(loader, 3))) == [list(kind(held_out))] * 3


class Negatives(Split):
    def __iter__(self):
        yield from range(20)
        yield from self.generator.integers(20, 10**6, 20).tolist()


@pytest.mark.parametrize("kind", [Shuffles, Filters, Negatives])
def test_a_stream_that_subsamples_has_other_samples_in_each_epoch(kind):
    gc.collect()
    here, there = (epochs(load(kind(True), workers=workers, seed=1), 3) for workers in (0, 1))
    assert here == there
    assert len({frozenset(flat(epoch)) for epoch in here}) == 3


@pytest.mark.parametrize("kind", [CopiesItsGenerator, Shuffles, Filters, SeedsGlobals, ByEpoch])
def test_a_run_does_too(kind):
    def read(stream, epoch):
        generators, samples = Generators([("dataset", stream)]), set()
        generators.seed_stream(epoch)
        call_set_epoch(stream, epoch)
        for sample in stream:
            samples.add(sample)
            generators.seed(sample + epoch)
        return samples

    splits = protect_stream_splits({"train": kind(False), "val": kind(True)})
    assert [read(splits["train"], epoch) for epoch in (0, 1, 2)] == [set(kind(False))] * 3
    assert read(splits["val"], 0) == set(kind(True))


def test_a_stream_that_is_separate_data_still_follows_the_epochs():
    train = ByEpoch(False)
    call_set_epoch(protect_stream_splits({"train": train, "val": [100, 101]})["train"], 2)
    assert train.epoch == 2


def test_a_library_outside_site_packages_is_one_and_its_set_epoch_is_left_alone():
    source = """
        from torch.utils.data import IterableDataset

        class Stream(IterableDataset):
            epoch = 0

            def set_epoch(self, epoch):
                self.epoch = epoch

            def __iter__(self):
                yield self.epoch
    """
    library, own = (write(f"target/{name}/__init__.py", source).absolute() for name in ("library", "own"))
    write("target/library-1.0.dist-info/RECORD", "library/__init__.py,,\n")
    sys.path.insert(0, str(own.parent.parent))
    assert not is_users_file(str(library))
    assert is_users_file(str(own))
    for name, expected in ("library", [0, 0]), ("own", [0, 1]):
        assert flat(flat(epochs(load(importlib.import_module(name).Stream(), workers=0)))) == expected
    held_out = protect_stream_splits({"train": importlib.import_module("library").Stream(), "val": [5]})[
        "train"
    ]
    call_set_epoch(held_out, 1)
    assert list(held_out) == [0]


class Unrepeatable(IterableDataset):
    dies = False

    def __iter__(self):
        for place, number in enumerate(np.random.default_rng().permutation(1000)[:40]):
            if self.dies and place == 30 and first_time("died"):
                sys.modules["os"]._exit(1)
            yield int(number)


def test_a_stream_that_does_not_repeat_itself_is_refused_when_it_is_read_again():
    first, second = load(Unrepeatable(), workers=0), load(Unrepeatable(), workers=0)
    batches = iter(first)
    next(batches), next(batches)
    second.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="gives other samples now that it is read again"):
        list(second)
    second.set_epoch(1)
    assert len(flat(second)) == 40
    (dying := Unrepeatable()).dies = True
    with pytest.raises(ValueError, match="gives other samples now that it is read again"):
        list(load(dying, workers=1))


def test_a_run_refuses_to_resume_it_unless_allowed():
    chosen = *settings(kind="Unseeded"), "run.dir=out"
    killed(3, *chosen)
    assert "gives other samples than before the resume" in refusal("train", quick_config(), *chosen)
    assert run(*chosen, allow_changes=True)["steps"] == 12
