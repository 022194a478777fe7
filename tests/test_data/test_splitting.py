"""The split is seeded and stratified, and stays put."""

import hashlib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from framework.data.image_files import ImageFiles
from framework.data.listing import FlatPaths, InMemoryArray, Split
from framework.data.splits import held_out
from framework.host.errors import SettingError
from pictures import numbered


def parts_of(names, fractions=(0.1, 0.1), seed=0):
    labels = np.unique([name.partition("/")[0] for name in names], return_inverse=True)[1]
    split = Split(ImageFiles(Path(), FlatPaths(names)), labels, np.arange(len(names)))
    parts = held_out(split, fractions, seed)
    assert sorted(np.concatenate(parts)) == list(range(len(names)))
    return [{names[row] for row in rows} for rows in parts]


def hashed(*classes, count):
    return [f"{c}/{hashlib.sha1(f'{c}{n}'.encode()).hexdigest()}.jpg" for c in classes for n in range(count)]


def sizes(names):
    return Counter(name.partition("/")[0] for name in names)


def of_rows(labels, rows=None):
    rows = np.arange(len(labels)) if rows is None else rows
    return held_out(Split(InMemoryArray(np.zeros((len(labels), 1)), False), labels, rows), [0.2, 0.1], 0)


@pytest.mark.parametrize("seed", range(3))
def test_numbered_files_give_exact_shares_in_each_class(seed):
    names = [*numbered("a", count=100), *(f"b/IMG_{number}_x.jp2" for number in range(2300, 3000))]
    _, val, test = parts_of(names, [0.15, 0.07], seed)
    assert sizes(val) == {"a": 15, "b": 105}
    assert sizes(test) == {"a": 7, "b": 49}


@pytest.mark.parametrize("step", [2, 10, 144, 1000])
def test_other_names_are_at_least_as_even_as_chance(step):
    names = [*hashed("a", count=2000), *(f"b/frame{number * step}.png" for number in range(2000))]
    for part in parts_of(names)[1:]:
        assert list(sizes(part).values()) == pytest.approx([200, 200], abs=45)


@pytest.mark.parametrize("make", [numbered, hashed])
def test_files_stay_put_as_files_and_classes_are_added(make):
    for seed in range(5):
        few, many = (
            parts_of(make("b", "d", count=80), seed=seed),
            parts_of(make(*"abcd", count=333), seed=seed),
        )
        assert [before - after for before, after in zip(few, many, strict=True)] == [set()] * 3


def test_the_seed_decides_and_neither_the_order_nor_the_extension_does():
    names = numbered("a", "b", count=200)
    val = parts_of(names)[1]
    assert parts_of(names[::-1])[1] == val
    assert {name[:-4] + ".png" for name in parts_of([name[:-4] + ".jpg" for name in names])[1]} == val
    assert all(len(parts_of(names, seed=seed)[1] & val) < 15 for seed in range(1, 20))


@pytest.mark.windows
def test_the_split_is_the_same_on_any_system_and_in_any_version():
    for e in "\xe9", "e\u0301":
        names = [*numbered(f"caf{e}", count=20), *hashed("b", count=20)]
        assert [sorted(map(names.index, part)) for part in parts_of(names)[1:]] == [
            [8, 17, 22, 34, 37],
            [0, 19, 21, 38],
        ]
    assert [rows.tolist() for rows in of_rows(np.arange(20) % 2)[1:]] == [[1, 7, 10, 14], [4, 13]]


def test_the_test_set_does_not_depend_on_val_fraction():
    names = [name for count in range(1, 30) for name in hashed(f"c{count}", count=count)]
    tests = [parts_of(names, [val, 0.2])[2] for val in (0, 0.01, 0.3, 0.75)]
    assert all(test == tests[0] for test in tests)
    assert parts_of(names, [0.1])[1] <= parts_of(names, [0.3])[1]


@pytest.mark.parametrize(("fractions", "enough"), [((0.1, 0.1), 5), ((0.45, 0.45), 3)])
def test_each_class_trains_and_one_with_enough_files_is_in_every_split(fractions, enough):
    names = [name for count in range(1, 15) for name in hashed(str(count), count=count)]
    for seed in range(20):
        train, val, test = (set(map(int, sizes(part))) for part in parts_of(names, fractions, seed))
        assert train == set(range(1, 15))
        assert val & test >= set(range(enough, 15))


def test_many_small_classes_give_no_more_than_was_asked():
    _, val, test = parts_of(hashed(*map(str, range(1000)), count=3))
    assert [len(val), len(test)] == pytest.approx([300, 300], abs=70)


def test_only_a_fraction_of_zero_gives_an_empty_part():
    for seed in range(20):
        assert all(parts_of(numbered("a", "b", count=3), [0.01, 0.01], seed))
    assert list(map(len, parts_of(numbered("a"), [0, 0.1]))) == [9, 0, 1]


@pytest.mark.parametrize(
    ("fractions", "message"),
    [
        ([0.1], r"data\.val_fraction is 0\.1, but the 2 samples are too few"),
        ([0, 0.1], r"data\.test_fraction is 0\.1, but the 2 samples are too few"),
        ([0.5, 0.5], "leaves nothing to train on"),
    ],
)
def test_too_few_samples_are_refused(fractions, message):
    with pytest.raises(SettingError, match=message):
        parts_of(["a/1.png", "b/1.png"], fractions)


def test_rows_are_stratified_and_stay_put_as_more_are_appended():
    labels = np.random.default_rng(0).permutation(np.repeat([1, 2], [200, 50]))
    before, after = of_rows(labels), of_rows(np.concatenate([labels, np.arange(100) % 3]))
    assert [np.bincount(labels[rows]).tolist() for rows in before[1:]] == [[0, 40, 10], [0, 20, 5]]
    assert all(set(old) <= set(new) for old, new in zip(before, after, strict=True))


def test_targets_make_no_strata_and_only_the_splits_own_rows_are_given():
    parts = of_rows(np.random.default_rng(0).random((300, 2), np.float32), np.arange(0, 300, 3))
    assert list(map(len, parts)) == [70, 20, 10]
    assert sorted(np.concatenate(parts)) == list(range(0, 300, 3))
