"""Finds the class that a setting names, and the positive one of two."""

from collections.abc import Sequence
from typing import Any

from framework.data.listing import join_names
from framework.host.errors import SettingError, suggestion

POSITIVE = "task.args.positive"
# Names that tell which class is the positive one: the second of each pair.
_OPPOSITES = ("0", "1"), ("-1", "1"), ("false", "true"), ("no", "yes"), ("negative", "positive")


def positive_label(given: Any, names: Sequence[str]) -> int | None:
    """The positive one of two classes, or None if neither the user nor their names say which it is.

    Not the rarer one: that may differ between folds, whose scores are averaged.
    """
    names = padded_names(names, 2)
    if given is not None:
        return label_of(POSITIVE, given, names)
    lower = [name.lower() for name in names]
    return next((lower.index(pair[1]) for pair in _OPPOSITES if set(pair) == set(lower)), None)


def padded_names(names: Sequence[str], outputs: int) -> list[str]:
    """A name for each output: its number, if the data gives none."""
    return [*names[:outputs], *map(str, range(len(names), outputs))]


def label_of(key: str, given: Any, names: list[str]) -> int:
    # YAML reads True, true and TRUE alike.
    known = [name.capitalize() for name in names] if isinstance(given, bool) else names
    if (name := str(given)) not in known:
        hint = suggestion(name, names) or f"The classes are: {join_names(names)}."
        raise SettingError(key, f"names {name}, which is no class. {hint}")
    return known.index(name)
