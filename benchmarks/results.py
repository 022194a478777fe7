"""What a race found, and its Markdown."""

import operator
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

Target = tuple[Literal["at least", "over", "at most", "under"], float]
_HOLDS = {"at least": operator.ge, "over": operator.gt, "at most": operator.le, "under": operator.lt}


@dataclass
class Row:
    """A figure for each side in each round. The ratio is ours over theirs, within a round."""

    work: str
    peer: str
    unit: str = ""
    ours: Sequence[float] = ()
    theirs: Sequence[float] = ()
    target: Target | None = None
    # The ratio is then theirs over ours.
    sooner: bool = False
    # Why there are no figures, or why they can't meet the target.
    fault: str = ""

    @property
    def ratios(self) -> list[float]:
        pairs = zip(self.ours, self.theirs, strict=True)
        return [theirs / ours if self.sooner else ours / theirs for ours, theirs in pairs]

    @property
    def verdict(self) -> str:
        if not self.ours:
            return f"not run: {self.fault}"
        if self.fault:
            return f"no: {self.fault}"
        if self.target is None:
            return ""
        holds, bound = _HOLDS[self.target[0]], self.target[1]
        is_met = holds(statistics.median(self.ratios), bound)
        rounds = sum(holds(ratio, bound) for ratio in self.ratios)
        split = f" (met in {rounds} of {len(self.ours)} rounds)" if 0 < rounds < len(self.ours) else ""
        return ("yes" if is_met else "no") + split

    def cells(self) -> list[str]:
        figures = ["", "", ""]
        if self.ours:
            figures = [f"{figure(statistics.median(one))} {self.unit}" for one in (self.ours, self.theirs)]
            figures.append(spread(self.ratios) + " sooner" * self.sooner)
        target = "{} {:g}".format(*self.target) if self.target else ""
        return [self.work, self.peer, *figures, target, self.verdict]


@dataclass
class Result:
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def figure(value: float) -> str:
    """Three significant digits, with no exponent."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:#.3g}"


def spread(ratios: Sequence[float]) -> str:
    median = figure(statistics.median(ratios))
    return f"{median} ({figure(min(ratios))} to {figure(max(ratios))})" if len(ratios) > 1 else median


def table(rows: Iterable[Row]) -> str:
    head = ["Work", "Against", "Ours", "Theirs", "Ratio (range)", "Target", "Met"]
    lines = [head, ["---"] * len(head), *(row.cells() for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
