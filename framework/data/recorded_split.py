"""Which samples a run has trained on and held out, by their content: eight bytes for each."""

import io
import logging
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from framework.data.contents import Digests
from framework.data.copies import Copies
from framework.data.listing import Indices, Split
from framework.host import successors
from framework.host.errors import ResumeError, too_new

log = logging.getLogger("crosstrain")
FORMAT = 1
SPLIT_RECORD = "split.npz"
HELD_OUT = "val", "test"


@dataclass(frozen=True)
class RecordedSplit:
    # Of all the inputs.
    digest: str
    with_labels: bool
    ids: dict[str, Digests]
    # Of the splits that were drawn from train. They hold for as long as `digest` does.
    rows: dict[str, Indices]

    @classmethod
    def of(cls, copies: Copies, splits: Mapping[str, Split], before: "RecordedSplit | None") -> Self:
        ids = {name: copies.ids(split, with_labels=False) for name, split in splits.items()}
        # Where equal inputs lie in several splits that were drawn, the labels help to tell them apart.
        drawn = [
            np.unique(one)
            for name, one in ids.items()
            if name == "train" or name not in copies.listing.splits
        ]
        with_labels = (
            before.with_labels if before else len(np.unique(np.concatenate(drawn))) < sum(map(len, drawn))
        )
        if with_labels:
            ids = {name: copies.ids(split, with_labels) for name, split in splits.items()}
        if before:
            # The model has still been trained on those that are gone.
            ids["train"] = np.union1d(ids["train"], before.ids["train"])
        rows = {name: split.rows for name, split in splits.items() if name not in copies.listing.splits}
        return cls(copies.digest(), with_labels, ids, rows)

    def save(self, folder: Path) -> None:
        arrays: dict[str, Any] = {"format": FORMAT, "digest": self.digest, "with_labels": self.with_labels}
        arrays |= {f"{name}_ids": ids for name, ids in self.ids.items()}
        arrays |= {f"{name}_rows": rows for name, rows in self.rows.items()}
        np.savez(file := io.BytesIO(), **arrays)
        successors.store(folder / SPLIT_RECORD, file.getvalue())

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        path = folder / SPLIT_RECORD
        try:
            with np.load(io.BytesIO(successors.read(path))) as arrays:
                if (version := int(arrays["format"])) <= FORMAT:
                    ids, rows = (
                        {name.removesuffix(end): arrays[name] for name in arrays if name.endswith(end)}
                        for end in ("_ids", "_rows")
                    )
                    return cls(str(arrays["digest"]), bool(arrays["with_labels"]), ids, rows)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, LookupError, EOFError, TypeError, zipfile.BadZipFile):
            cure = "Restore it; or if the data has not changed, delete it."
            raise ResumeError(f"{path}: can't be read. {cure}") from None
        raise ResumeError(f"{path}: {too_new(version, FORMAT)}")

    def applied(self, copies: Copies, for_new: Mapping[str, Split] | None = None) -> dict[str, Split]:
        """The listing's splits, with every sample where the run had it. New ones go as `for_new` says."""
        given, train = dict(copies.listing.splits), copies.listing.splits["train"]
        drawn = [name for name in HELD_OUT if name not in given]
        places = np.zeros(len(train.inputs), np.int8)
        if copies.digest() == self.digest:
            for number, name in enumerate(drawn, 1):
                places[self.rows.get(name, [])] = number
        else:
            given |= {
                name: self._never_trained_on(copies, name)
                for name in given
                if name in self.ids and name != "train"
            }
            ids = copies.ids(train, self.with_labels)
            is_new = ~np.isin(ids, np.concatenate(list(self.ids.values())))
            for number, name in enumerate(drawn, 1):
                if for_new and name in for_new:
                    places[np.intersect1d(for_new[name].rows, train.rows[is_new])] = number
                if name in self.rows:
                    free = places[train.rows] == 0
                    places[train.rows[free][self._among(ids[free], name)]] = number
        named = enumerate(["train", *drawn])
        found = {
            name: train._replace(rows=train.rows[places[train.rows] == number]) for number, name in named
        }
        return {name: split for name, split in (given | found).items() if len(split.rows) or name == "train"}

    def met(self, copies: Copies, split: Split, names: Sequence[str]) -> NDArray[np.bool_]:
        """Whether each sample was in one of the run's splits of these names."""
        known = np.concatenate([self.ids[name] for name in names if name in self.ids])
        found = np.isin(copies.ids(split, self.with_labels), known)
        found[found] = ~copies.by_chance(split._replace(rows=split.rows[found]))
        return found

    def _never_trained_on(self, copies: Copies, name: str) -> Split:
        """A source that splits by itself deals the samples anew when they change."""
        split = copies.listing.splits[name]
        moved = self.met(copies, split, ["train"]) & ~np.isin(
            copies.ids(split, self.with_labels), self.ids[name]
        )
        if moved.any():
            count = f"{moved.sum():,} of the {len(moved):,}"
            log.warning(
                "The run was trained on %s samples that are now in %s, so they are left out.", count, name
            )
        return split._replace(rows=split.rows[~moved])

    def _among(self, ids: Digests, name: str) -> NDArray[np.bool_]:
        """With their new copies. Of rows that another split has too, only as many as were held out."""
        held = np.sort(self.ids[name])
        counts = np.searchsorted(held, ids, "right") - np.searchsorted(held, ids)
        order = np.argsort(ids, kind="stable")
        earlier = np.empty(len(ids), np.int64)
        earlier[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
        is_elsewhere = np.isin(ids, np.concatenate([one for other, one in self.ids.items() if other != name]))
        return np.asarray(np.where(is_elsewhere, earlier < counts, counts > 0))
