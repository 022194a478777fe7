"""Padding and the batch check, and the manual of all the loader's tools."""

import pickle
import re
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, default_collate

from framework import PadCollate, check_batch
from framework.loader.collate import BatchError
from support import ROOT

Pair = namedtuple("Pair", "tokens label")
EXAMPLES = re.findall(
    r"```python\n(.*?)```",
    (ROOT / "docs/loader.md").read_text("utf-8").partition("\n## Tools\n")[2],
    re.DOTALL,
)


@pytest.mark.parametrize("code", EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_manuals_examples_print_what_they_say(code, capsys):
    exec(code, {"__name__": "__main__"})
    assert capsys.readouterr().out.splitlines() == re.findall(r"# (.*)", code)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.lists(st.integers(0, 9), max_size=6), min_size=1, max_size=4),
    st.sampled_from([list, lambda row: np.array(row, np.int64), lambda row: torch.tensor(row).long()]),
    st.sampled_from(["left", "right"]),
    st.integers(1, 4),
)
def test_the_mask_gives_back_each_sample(rows, kind, side, multiple):
    values, mask = PadCollate(-1, side=side, multiple=multiple)([kind(row) for row in rows])
    width = values.shape[1]
    assert width % multiple == 0
    assert 0 <= width - max(map(len, rows)) < multiple
    gaps = [[-1] * (width - len(row)) for row in rows]
    assert values.tolist() == [g + r if side == "left" else r + g for r, g in zip(rows, gaps, strict=True)]
    assert values.dtype == torch.int64
    assert mask.dtype == torch.bool
    assert torch.equal(mask, values != -1)


@pytest.mark.parametrize("lengths", [[2], [2, 2], [0, 3], [3, 1]])
def test_the_structure_ignores_the_lengths(lengths):
    batch = PadCollate()(
        [{"pair": Pair(np.ones((n, 4)), n), "text": {"ids": [1] * n, 7: [1.0] * n}} for n in lengths]
    )
    assert list(batch) == ["pair", "text"]
    assert list(batch["text"]) == ["ids", "ids_mask", 7]
    assert batch["pair"].tokens.values.shape == (len(lengths), max(lengths), 4)
    assert batch["pair"].tokens.mask.sum(1).tolist() == batch["pair"].label.tolist() == lengths
    assert batch["text"][7].values.dtype == torch.float32


def test_numbers_and_strings_collate_as_in_torch():
    samples = [
        (n, n / 2, n > 0, "a", np.float32(n), torch.tensor(n), np.array(n), {"s": "b"}) for n in (0, 1)
    ]
    assert repr(PadCollate()(samples)) == repr(default_collate(samples))


def test_options_by_field_survive_pickling():
    collate = PadCollate({"text.labels": -100}, fields=["text", "image"], dim={"image": (-2, -1)})
    samples = [
        {"text": {"ids": [7] * n, "labels": [1] * n}, "image": torch.ones(3, n, 3 - n), "size": [n, n]}
        for n in (1, 2)
    ]
    batch = pickle.loads(pickle.dumps(collate))(samples)
    assert batch["text"]["ids"].tolist() == [[7, 0], [7, 7]]
    assert batch["text"]["labels"].tolist() == [[1, -100], [1, 1]]
    assert batch["image_mask"].int().tolist() == [[[1, 1], [0, 0]], [[1, 0], [1, 0]]]
    assert torch.equal(batch["image"][:, 2].bool(), batch["image_mask"])
    assert batch["size"].tolist() == [[1, 1], [2, 2]]
    assert "size_mask" not in batch


@pytest.mark.filterwarnings("error")
def test_awkward_sequences():
    boxes, mask = PadCollate()([[], [[1, 2, 3, 4]], [(0.5, 0, 0, 0)]])
    assert boxes[:, 0, 0].tolist() == [0, 1, 0.5]
    assert mask.tolist() == [[False], [True], [True]]
    assert PadCollate()([np.arange(3)[::-1], np.broadcast_to(5, 2)]).values.tolist() == [[2, 1, 0], [5, 5, 0]]
    assert PadCollate()([{"w": []}, {"w": ["a", "b"]}]) == {"w": [[], ["a", "b"]]}
    assert PadCollate()([np.ones(2, np.uint16), np.ones(1, np.uint16)]).values.tolist() == [[1, 1], [1, 0]]


def shared_in_worker(samples):
    (values, mask), fixed, label = PadCollate(fields=0)(samples)
    return [tensor.is_shared() for tensor in (values, mask, fixed, label)]


def test_a_worker_allocates_no_shared_memory():
    samples = [([1] * n, np.ones(2), torch.tensor(n)) for n in (1, 2)]
    assert list(DataLoader(samples, 2, num_workers=1, collate_fn=shared_in_worker)) == [[False] * 4]


@pytest.mark.parametrize(
    ("options", "samples", "message"),
    [
        ({}, [{"x": np.ones((2, 3))}, {"x": np.ones((2, 4))}], r"'x'.*\(2, 4\) in sample 1.*dim="),
        ({"fields": 0}, [([1], [1]), ([1], [1, 2])], r"'1'.*\(2,\) in sample 1.*fields="),
        ({}, [{"a": 1}, {"b": 1}], r"\['b'\] in sample 1"),
        ({}, [{"a": [1]}, {"a": None}], "'a' is an array in sample 0, but a NoneType in sample 1"),
        ({}, [{"a": None}], "'a' can't be collated"),
        ({}, [{"a": [[1], [1, 2]]}], "'a' is not a rectangular.*sample 0"),
        ({}, [{"a": [1], "a_mask": [1]}], "would replace 'a_mask'"),
        ({"value": {"lables": 1}}, [{"labels": [1]}], "Did you mean labels"),
        ({"value": -100}, [np.ones(1, np.uint8)], "uint8, which can't hold -100"),
        ({"value": 0.5}, [[1]], "can't hold 0.5"),
        ({"dim": 1}, [[1]], "too few for dim=1"),
        ({"side": "top"}, [[1]], "side must be"),
        ({"multiple": 0}, [[1]], "multiple must be"),
        ({}, [], "no samples"),
    ],
)
def test_padding_names_what_is_wrong(options, samples, message):
    with pytest.raises(ValueError, match=message):
        PadCollate(**options)(samples)


def faults(batch, **options):
    with pytest.raises(ValueError, match="The batch has") as caught:
        check_batch(batch, **options)
    return str(caught.value).split("\n- ")[1:]


@dataclass
class Record:
    y: np.ndarray
    x: np.ndarray


@pytest.mark.parametrize(
    "batch",
    [
        torch.ones(2, 3),
        (torch.ones(2, 3), torch.tensor([2, -100]), torch.tensor([50, 51]), ("a", "b"), torch.tensor(1.0)),
        {"labels": torch.tensor([[0.2, 0.8, 0]] * 2), "image": torch.ones(2, 3)},
        Record(np.array([0, 2], np.uint16), np.ones((2, 3), np.float32)),
        PadCollate({1: -100})([([1.0] * n, [2] * n) for n in (1, 3)]),
    ],
)
def test_a_sound_batch_is_returned(batch):
    assert check_batch(batch, shape=(None, 3), dtype="float32", value_range=(0, 1), num_classes=3) is batch


def test_every_fault_is_listed_with_its_field_and_rows():
    image = torch.zeros(4, 8, 8, 3, dtype=torch.float64)
    image[1, 0, 0, 0], image[2, 1, 1, 1], image[3] = torch.nan, torch.inf, -2
    batch = {"image": image, "meta": {"label": torch.tensor([0, 10, -1, -100]), "names": ["a"]}}
    found = faults(batch, shape=(None, 3, 8, 8), dtype=torch.float32, value_range=(0, None), num_classes=10)
    expected = [
        r"'image' has shape \(4, 8, 8, 3\).*channels come last",
        "'image' is torch.float64, not torch.float32",
        r"'image' has NaN in row 1\.",
        r"'image' has infinity in row 2\.",
        r"'image' has the value -2, outside \[0, inf\] in row 3\.",
        "'meta.label' has values from -1 to 10 in rows 1, 2,",
        "'meta.names' has 1",
    ]
    for fault, pattern in zip(found, expected, strict=True):
        assert re.search(pattern, fault)


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        (torch.tensor([156], dtype=torch.uint8), {"num_classes": 10}, "the value 156"),
        (torch.tensor([-100]), {"num_classes": 10, "ignore_index": None}, "the value -100"),
        (torch.tensor([0.5]), {"num_classes": 2}, "not whole numbers"),
        (torch.tensor([[0.0, 2.0]]), {"num_classes": 2}, "probabilities"),
        (torch.full((20,), torch.nan), {}, "6, 7 and 12 more"),
        (torch.ones(2, 3), {"shape": (3,)}, "start it with None"),
        ({"image": torch.ones(1)}, {"shape": {"imgae": (1,)}}, "Did you mean image"),
        ({"a": torch.ones(1), "b": torch.ones(1)}, {"num_classes": 2}, "which field"),
        ((torch.ones(1), [torch.ones(1), torch.tensor([3])]), {"num_classes": {"1.1": 3}}, "'1.1'"),
    ],
)
def test_single_faults(batch, options, message):
    (fault,) = faults(batch, **options)
    assert message in fault


def test_the_error_names_samples_if_there_is_a_name_for_each_row():
    batch = torch.tensor([0, torch.nan, torch.nan])
    with pytest.raises(BatchError, match=r"has NaN in samples b\.png, c\.png\."):
        check_batch(batch, names=["a.png", "b.png", "c.png"])
    with pytest.raises(BatchError, match=r"has NaN in rows 1, 2\."):
        check_batch(batch, names=["a.png"])


def test_the_error_keeps_its_type_when_it_comes_from_a_worker_of_torchs():
    with pytest.raises(BatchError, match="has NaN"):
        list(DataLoader([torch.tensor([torch.nan])], None, num_workers=1, collate_fn=check_batch))


def test_checks_can_be_turned_off():
    batch = {"x": torch.ones(2), "bias": torch.full((3,), -torch.inf)}
    assert len(faults(batch)) == 2
    assert check_batch(batch, finite={"bias": False}, same_size=False) is batch
    assert check_batch(batch["bias"], finite=False) is batch["bias"]
    with pytest.raises(ValueError, match="no tensors"):
        check_batch(None)
