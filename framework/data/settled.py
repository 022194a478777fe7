"""What a run has settled about its data, which holds for its resumes and for the use of its model."""

from typing import TYPE_CHECKING, NamedTuple

from framework.data.preprocessing import Preprocessing

if TYPE_CHECKING:
    from framework.data.recorded_split import RecordedSplit

# Under 1, a table's target may be its last column, class codes are respelt, and a split may part copies.
RULES = 2


class Settled(NamedTuple):
    """The default is that of a new run."""

    rules: int = RULES
    preprocessing: Preprocessing | None = None
    split: "RecordedSplit | None" = None

    @property
    def is_lenient(self) -> bool:
        return self.rules < RULES


NEW = Settled()
