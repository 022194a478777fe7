"""The settings that a sweep varies, as its arguments give them: `key=a,b,c` or `key=log:LOW:HIGH`."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from framework.config.secrets import names_a_secret
from framework.host.errors import InputError

# The value of each varied key, as it would be typed after `key=`.
Point = dict[str, str]
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
# Neither C:\data nor module:callable looks like this.
_MEANT_AS_RANGE = re.compile(rf"(log|float|int):[-+.\d].*|[A-Za-z_-]{{2,}}:{_NUMBER}:{_NUMBER}")
_RANGES = "log:LOW:HIGH, float:LOW:HIGH or int:LOW:HIGH"


@dataclass(frozen=True)
class Range:
    kind: str
    low: float
    high: float

    def text(self, value: float) -> str:
        """Rounded to be read, though never to fewer than a thousand steps."""
        if self.kind == "int":
            return str(round(value))
        width = self.high - self.low
        digits = 3 - math.floor(math.log10(min(value, width) if self.kind == "log" else width))
        return repr(min(max(round(value, digits), self.low), self.high))

    def samples(self) -> list[str]:
        # The third is not whole, which a setting that counts would refuse.
        inside = [] if self.kind == "int" else [repr(self.low + (self.high - self.low) / math.pi)]
        return [self.text(self.low), self.text(self.high), *inside]

    def __str__(self) -> str:
        return ":".join([self.kind, *(repr(end).removesuffix(".0") for end in (self.low, self.high))])


class Space:
    def __init__(self, arguments: Sequence[str]) -> None:
        self.axes: dict[str, list[str] | Range] = {}
        self._arguments = [(argument.partition("=")[0].strip(), argument) for argument in arguments]
        keys = [key for key, _ in self._arguments]
        for key, argument in self._arguments:
            # A secret is one value, whatever commas it holds.
            if not any(map(names_a_secret, key.split("."))) and (axis := _axis(argument)):
                if keys.count(key) > 1:
                    raise InputError(f"argument {argument}: {key} is given twice. Keep one.")
                self.axes[key] = axis
        if not self.axes:
            grid, search = "training.optimizer.lr=0.01,0.1", "training.optimizer.lr=log:1e-4:1e-1 --trials 20"
            raise InputError(
                f"No setting has several values. Give choices, as in {grid}, or a range: {search}"
            )

    def overrides(self, point: Point) -> list[str]:
        return [f"{key}={point[key]}" if key in point else argument for key, argument in self._arguments]

    @property
    def ranges(self) -> dict[str, Range]:
        return {key: axis for key, axis in self.axes.items() if isinstance(axis, Range)}

    @property
    def size(self) -> float:
        """How many different points it has."""
        if any(one.kind != "int" for one in self.ranges.values()):
            return math.inf
        return math.prod(len(a) if isinstance(a, list) else a.high - a.low + 1 for a in self.axes.values())

    def samples(self, key: str) -> list[str]:
        """Each choice, or the ends of a range and a value between them."""
        axis = self.axes[key]
        return axis.samples() if isinstance(axis, Range) else axis

    @property
    def first(self) -> Point:
        return {key: self.samples(key)[0] for key in self.axes}

    def grid(self) -> Iterator[Point]:
        return (dict(zip(self.axes, row, strict=True)) for row in product(*map(self.samples, self.axes)))

    def as_record(self) -> dict[str, str]:
        return {key: ",".join(a) if isinstance(a, list) else str(a) for key, a in self.axes.items()}


def _axis(argument: str) -> list[str] | Range | None:
    choices = _split(argument.partition("=")[2])
    if any(map(_MEANT_AS_RANGE.fullmatch, choices)):
        if len(choices) > 1:
            raise InputError(f"argument {argument}: mixes a range with choices. Give one or the other.")
        return _range(argument, choices[0])
    if len(choices) > 1 and not all(choices):
        cure = "Put no space after a comma, null for no value, and quotes around text that holds a comma."
        raise InputError(f"argument {argument}: has an empty choice. {cure}")
    return choices if len(choices) > 1 else None


def _split(text: str) -> list[str]:
    """As in an override, brackets and quotes count only in a value that starts with one."""
    choices, depth, quote = [""], 0, ""
    for character in text:
        so_far = choices[-1].strip()
        if quote:
            is_escaped = quote == '"' and (len(so_far) - len(so_far.rstrip("\\"))) % 2
            quote = "" if character == quote and not is_escaped else quote
        elif character == "," and not depth:
            choices.append("")
            continue
        # YAML writes a single quote inside single quotes twice.
        elif character in "'\"" and (not so_far or (so_far[0] in "[{'" and so_far[-1] in "[{,:'")):
            quote = character
        elif depth or not so_far:
            depth = max(0, depth + (character in "[{") - (character in "]}"))
        choices[-1] += character
    return [choice.strip() for choice in choices]


def _range(argument: str, text: str) -> Range:
    found = re.fullmatch(rf"(log|float|int):({_NUMBER}):({_NUMBER})", text)
    if not found:
        raise InputError(f"argument {argument}: is not a range. Write {_RANGES}, or put text in quotes.")
    kind, low, high = found[1], float(found[2]), float(found[3])
    if not 0 < high - low < math.inf:
        raise InputError(f"argument {argument}: must go from a lower number to a higher one. Mend its ends.")
    if kind == "log" and low <= 0:
        raise InputError(f"argument {argument}: a log range can't reach 0. Start above it, or use float:.")
    if kind == "int" and not (low.is_integer() and high.is_integer()):
        raise InputError(f"argument {argument}: an int range needs whole ends. Round them, or use float:.")
    return Range(kind, low, high)
