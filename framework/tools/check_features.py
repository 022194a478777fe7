"""The part of `check --data` for a table: its categories, its gaps, and features that give a target away."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.config.schema import DataConfig, TableArgs
from framework.data.dataset import BuiltInDataset
from framework.data.features import EncodedTable, Feature, count_gaps, read_columns
from framework.data.listing import normalize_name
from framework.loader.rng import derive_seed, permutation
from framework.report.console import align_columns, escape_control
from framework.tools.windows_check import Findings, counted

_MAX_COLUMNS_SHOWN, _MAX_ROWS, _MAX_TARGETS, _FOLDS = 40, 10_000, 20, 5
# A feature gives a target away if it leaves no more than this share of a constant guess's mistakes, or for
# a quantity, of the variance of its ranks.
_MISTAKES_LEFT, _VARIANCE_LEFT = 0.02, 0.001
# If a constant guess is wrong in fewer rows than this, a feature may be right by chance.
_MIN_MISTAKES = 10
# With more distinct numbers than this for each class, a feature is a measurement, and no code for a class.
_CODES_PER_CLASS = 20

_Column = NDArray[Any]


def check_features(train: BuiltInDataset, data: DataConfig, targets: Sequence[str], report: Findings) -> None:
    table = train.inputs
    assert isinstance(table, EncodedTable)
    gaps = count_gaps(table.raw, train.rows).tolist()
    shown = [
        [escape_control(feature.column), _read_as(feature), f"{count:,}"]
        for feature, count in zip(table.features, gaps, strict=True)
        if count or feature.categories is not None
    ]
    if hidden := shown[_MAX_COLUMNS_SHOWN:]:
        shown[_MAX_COLUMNS_SHOWN:] = [[f"({len(hidden):,} others)", "", ""]]
    if shown:
        report.lines += align_columns([["column", "read as", "gaps in train"], *shown])
    report.lines.append(
        f"The model gets {counted(table.shape[1], 'input')} from {counted(len(gaps), 'column')}."
    )

    chosen = set(map(normalize_name, TableArgs.model_validate(data.args).inputs))
    for column, target in _giveaways(train, table, targets):
        problem = f"Column {column} gives the target away: alone, it predicts {target} in held-out rows"
        if normalize_name(column) in chosen:
            report.notes.append(f"{problem}. Make sure that it is known when you predict.")
        else:
            other = "If it is known when you predict, list it with the other features in data.args.inputs."
            report.errors.append(f"{problem}. Add it to data.args.ignore. {other}")


def _read_as(feature: Feature) -> str:
    if not feature.width:
        return "unused"
    if feature.categories is None:
        return "numbers"
    rare = f", and rare ones in {feature.rare_share:.1%} of rows" if feature.rare_share else ""
    return f"categories: {len(feature.categories)}{rare}"


def _giveaways(train: BuiltInDataset, table: EncodedTable, targets: Sequence[str]) -> list[tuple[str, str]]:
    """Each such column, with its target. It is cross-validated within the training rows."""
    rows = train.rows[permutation(derive_seed("giveaways"), len(train.rows))[:_MAX_ROWS]]
    # By group, or any feature that tells patients apart would seem to tell their diagnosis.
    units = np.arange(len(rows)) if train.groups is None else _codes(train.groups[rows])
    names = [", ".join(targets)] if train.label_kind == "classification" else train.classes
    labels = list(zip(names, train.labels[rows].reshape(len(rows), -1).T, strict=True))[:_MAX_TARGETS]
    found = []
    for place, values in read_columns(table.raw, rows, np.array([one.width > 0 for one in table.features])):
        feature, is_quantity = table.features[place], train.label_kind == "regression"
        # The gaps themselves may tell, or the column may be a copy wherever it has a value.
        views: list[slice | NDArray[np.bool_]] = [slice(None), *[~np.isnan(values)] * feature.marks_gaps]
        for (name, truth), view in product(labels, views):
            if _predicts(values[view], feature.categories is None, truth[view], is_quantity, units[view]):
                found.append((feature.column, name))
                break
    return found


def _predicts(values: _Column, are_numbers: bool, truth: _Column, is_quantity: bool, units: _Column) -> bool:
    _, firsts, codes = np.unique(values, return_index=True, return_inverse=True)
    classes = _codes(truth)
    constant_mistakes = len(truth) - np.bincount(classes, minlength=1).max()
    if constant_mistakes < _MIN_MISTAKES:
        return False
    folds = units % _FOLDS
    if are_numbers and codes.max() >= _CODES_PER_CLASS * (1 if is_quantity else classes.max() + 1):
        # A measurement must predict from its neighbours, as equal ones may be a repeated row.
        folds = np.where(np.isnan(values), folds, folds[firsts][codes])
    if folds.min() == folds.max():
        return False
    # In ranks, a rescaling or a logarithm is a straight line, and no outlier outweighs the rest.
    x, y = _ranks(codes), _ranks(classes) if is_quantity else classes
    guesses = np.empty(len(y))
    for held in (folds == fold for fold in range(_FOLDS)):
        guesses[held] = _guess(x[~held], y[~held], x[held], is_quantity)
    if is_quantity:
        return bool(np.mean((guesses - y) ** 2) <= _VARIANCE_LEFT * y.var())
    return bool((guesses != y).sum() <= _MISTAKES_LEFT * constant_mistakes)


def _guess(x: _Column, y: _Column, asked: _Column, is_quantity: bool) -> _Column:
    """The mean or the commonest `y` of an equal `x`, or failing that, of its neighbours."""
    seen, places = np.unique(x, return_inverse=True)
    if is_quantity:
        return np.interp(asked, seen, np.bincount(places, y) / np.bincount(places))
    pairs, counts = np.unique(places * (y.max() + 1) + y, return_counts=True)
    where, classes = np.divmod(pairs[np.argsort(counts, kind="stable")], y.max() + 1)
    # Of several classes for one place, the last stays.
    answers = np.empty(len(seen))
    answers[where] = classes
    return np.asarray(answers[np.searchsorted(seen, asked).clip(max=len(seen) - 1)])


def _codes(values: _Column) -> _Column:
    """Number the distinct values in rising order. Gaps are one value, the last."""
    return np.unique(values, return_inverse=True)[1]


def _ranks(codes: _Column) -> _Column:
    counts = np.bincount(codes)
    return np.asarray(counts.cumsum() - counts / 2)[codes]
