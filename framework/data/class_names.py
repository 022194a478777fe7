"""From labels written as text to class numbers. The classes are those of train, in sorted order."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal

import numpy as np

from framework.data.listing import Indices
from framework.data.naming import listed
from framework.host.errors import InputError, suggestion

log = logging.getLogger("crosstrain")

# A comma before three digits may mark thousands.
_NUMBER = re.compile(r"[-+]?\d{1,40}(\.\d{0,40}|,(?!\d{3}$)\d{1,40})?([eE][-+]?\d\d?)?", re.ASCII)
# Its spelling is part of it: 007 is not 7, nor 1.10 the same as 1.1. But 1.0 is 1, as programs write that.
_CODE = re.compile(r"0\d+([.,]\d+)?|\d+[.,]\d*[1-9]\d*", re.ASCII)
# Letters and genotypes, where `a` and `A` do differ.
_CASE_MATTERS_UP_TO = 2
_MANY = 20
# Invisible characters go, and the digits and signs of Asian input methods become the usual ones.
_PLAIN = {
    **dict.fromkeys(map(ord, "\0\u200b\ufeff")),
    **{ord(usual) + 0xFEE0: usual for usual in "0123456789+-."},
    ord("\u2212"): "-",
}


def is_numeral(label: str) -> bool:
    return _NUMBER.fullmatch(label.translate(_PLAIN)) is not None


class ClassNames:
    def __init__(self, train: Iterable[str], is_lenient: bool = False) -> None:
        counts, self._is_lenient = Counter(train), is_lenient
        self._are_numbers = all(map(is_numeral, counts))
        spellings: dict[str, Counter[str]] = {}
        for label, count in counts.items():
            name = self._tidy(label)
            spellings.setdefault(_identity(name), Counter())[name] += count
        names = [min(found, key=lambda name: (-found[name], name)) for found in spellings.values()]
        self.names = sorted(names, key=lambda name: (Decimal(name) if self._are_numbers else 0, name))
        self._numbers = {_identity(name): number for number, name in enumerate(self.names)}
        if self._are_numbers and not is_lenient and any("." in name for name in self.names):
            # Among 1.1 and 1.2, 1.0 is a code too.
            written = {
                self._tidy(label): label
                for label, _ in counts.most_common()[::-1]
                if "e" not in label.lower()
            }
            self.names = [written.get(name, name).translate(_PLAIN).replace(",", ".") for name in self.names]
        self._samples = counts.total()
        words = sorted(label for label in counts if not is_numeral(label))
        # Not the letters among the digits of a set of characters.
        are_rare = 3 * sum(counts[word] for word in words) < self._samples
        self._odd_ones = [word for word in words if len(word) > 1 and are_rare]
        if mixed := [" and ".join(sorted(found)) for found in spellings.values() if len(found) > 1]:
            log.warning("Labels that differ only in letter case are one class: %s.", listed(mixed))

    def _tidy(self, label: str) -> str:
        label = label.translate(_PLAIN)
        if not (self._are_numbers and is_numeral(label)):
            return " ".join(unicodedata.normalize("NFC", label).split())
        if not self._is_lenient and _CODE.fullmatch(label):
            return label.replace(",", ".")
        text = format(Decimal(label.replace(",", ".")), "f")
        text = text.rstrip("0").rstrip(".") if "." in text else text
        return "0" if text == "-0" else text

    def numbers(self, labels: Sequence[str], place: Callable[[int], str]) -> Indices:
        known = {label: self._numbers.get(_identity(self._tidy(label)), -1) for label in set(labels)}
        numbers = np.fromiter(map(known.__getitem__, labels), np.int64, len(labels))
        if (numbers < 0).any():
            row = int(numbers.argmin())
            hint = suggestion(labels[row], self.names) or f"It has: {listed(self.names)}."
            problem = f'has the label "{labels[row]}", which train does not have'
            raise InputError(f"{place(row)}: {problem}. {hint} Correct it, or add such samples to train.")
        return numbers

    def check_for_classification(self, where: str) -> None:
        """`where` names the column or array, to start a message."""
        count, other = len(self.names), "name the right one in data.args.target"
        if count < 2:
            raise InputError(
                f'{where} has only one class in train, "{self.names[0]}". Add others, or {other}.'
            )
        most_differ = count > self._samples / 2
        cure = f"To predict a quantity, set task.name=regression; or {other}."
        has_fractions = any("." in name for name in self.names) and (count > _MANY or most_differ)
        if self._are_numbers and (has_fractions or (count > _MANY and most_differ and not self._is_lenient)):
            raise InputError(f"{where} holds quantities, not classes ({listed(self.names[:3])}...). {cure}")
        if self._odd_ones:
            log.warning(
                "%s holds numbers, but also %s, read as classes. Check them.", where, listed(self._odd_ones)
            )
        if count > _MANY and most_differ:
            log.warning("%s has %d classes in %d samples. %s", where, count, self._samples, cure)


def _identity(name: str) -> str:
    return name if len(name) <= _CASE_MATTERS_UP_TO and name.lower() != "no" else name.casefold()
