"""A shard's index: where each sample is, its label and its hash. It is made by reading the shard once.

The same shard gives the same index anywhere, so results and fingerprints may depend on it.
"""

import json
import sys
import tarfile
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from threading import Lock
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_hexdigest, xxh3_64_intdigest, xxh32_intdigest

from framework.config.schema import ShardsArgs
from framework.data.decode import JPEG_MAGIC
from framework.data.image_files import is_image_name
from framework.data.listing import in_threads
from framework.data.shards import formats
from framework.data.shards.storage import Shard, Storage
from framework.host.errors import InputError, RunError
from framework.host.files import write_atomically
from framework.host.terminal import ProgressLine

FORMAT = 1
# What `pack` writes beside the shards.
INDEX_FILE, CLASSES_FILE = "index.npz", "classes.txt"
# The range to read and its checksum, then the image's place in that range, and the sample's hash. The range
# is empty in a compressed Parquet file, where only a whole row group can be read.
SAMPLE = np.dtype(
    [("start", "<i8"), ("size", "<u4"), ("check", "<u4"), ("at", "<u4"), ("length", "<u4"), ("hash", "<u8")]
)
# A part is what the shuffle keeps together: a tar file, or a Parquet file's row group of that `number`.
PART = np.dtype(
    [
        *((name, "<i8") for name in ("start", "size", "samples", "number", "footer_size")),
        *(("hash", "<u8"), ("may_be_deep", "?")),
    ]
)
_LABEL_COLUMNS = "label", "labels", "cls", "class", "target"
# Enough to hide a server's latency. Each holds a row group in memory.
_THREADS = 4


class ShardIndex(NamedTuple):
    samples: NDArray[Any]
    parts: NDArray[Any]
    # The distinct labels as written, and for each sample its place among them. No label is "".
    labels: NDArray[np.str_]
    codes: NDArray[np.uint32]
    # The names of the class numbers, if the shard has them.
    classes: NDArray[np.str_]


def save_indexes(path: Path, indexes: Mapping[str, ShardIndex], sizes: Sequence[int]) -> None:
    arrays: dict[str, Any] = {"format": FORMAT, "names": list(indexes), "sizes": sizes}
    for number, index in enumerate(indexes.values()):
        arrays |= {f"{field}{number}": array for field, array in index._asdict().items()}
    with write_atomically(path) as file:
        np.savez(file, **arrays)


def _load(file: BinaryIO) -> dict[str, tuple[int, ShardIndex]]:
    """Each shard's size and index. Nothing if the file is damaged or another program's."""
    with suppress(ValueError, LookupError, EOFError, zipfile.BadZipFile), np.load(file) as arrays:
        shards = zip(arrays["names"].tolist(), arrays["sizes"].tolist(), strict=True)
        return {
            name: (size, ShardIndex(*(arrays[f"{field}{number}"] for field in ShardIndex._fields)))
            for number, (name, size) in enumerate(shards if arrays["format"] == FORMAT else ())
        }
    return {}


def packed_indexes(storage: Storage, files: Mapping[str, Shard]) -> dict[str, ShardIndex]:
    """What `pack` wrote. It can't know a copy's ETag, so each sample is also checked as it is read."""
    if INDEX_FILE not in files:
        return {}
    with storage.open(files[INDEX_FILE]) as file:
        packed = _load(file)
    for name, (size, _) in packed.items():
        if (found := files[name].size if name in files else None) != size:
            problem = "is missing" if found is None else f"has {found:,} bytes, but was packed with {size:,}"
            hint = f"Copy it again; or to use the shards as they are, delete {INDEX_FILE}."
            raise InputError(f"{storage.root}/{name}: {problem}. {hint}")
    return {name: index for name, (_, index) in packed.items()}


def cached_indexes(
    storage: Storage, shards: list[Shard], args: ShardsArgs, is_lenient: bool, cache: Path
) -> dict[str, ShardIndex]:
    """Index the shards that `cache` does not know by their size and version."""
    found, lock = dict[str, ShardIndex](), Lock()

    def path_of(shard: Shard) -> Path:
        key = storage.root, shard, args.inputs, args.target, is_lenient
        return cache / "indexes" / f"{xxh3_64_hexdigest(ascii(key).encode())}.npz"

    def make(shard: Shard) -> None:
        found[shard.name] = index = index_shard(storage, shard, args, is_lenient)
        # If this can't be saved, the next start only has to read the shard again.
        with suppress(OSError, RunError):
            path_of(shard).parent.mkdir(parents=True, exist_ok=True)
            save_indexes(path_of(shard), {shard.name: index}, [shard.size])
        with lock:
            if line.due:
                line.show("Indexing", len(found), len(shards), f"{len(found):,} of {len(shards):,} shards")

    for shard in shards:
        with suppress(OSError), path_of(shard).open("rb") as file:
            found |= {name: index for name, (_, index) in _load(file).items()}
    with closing(ProgressLine(sys.stderr)) as line:
        in_threads(make, [shard for shard in shards if shard.name not in found], _THREADS)
    return found


def index_shard(storage: Storage, shard: Shard, args: ShardsArgs, is_lenient: bool = False) -> ShardIndex:
    """With `is_lenient`, samples need not have one image and one label."""
    indexer = _Indexer(f"{storage.root}/{shard.name}", args, is_lenient)
    with storage.open(shard) as file:
        try:
            (indexer.read_parquet if is_parquet(shard.name) else indexer.read_tar)(file)
        except InputError:
            raise
        except tarfile.ExtractError as link:
            hint = "Write the shard again, with tar --dereference --hard-dereference."
            raise InputError(f"{indexer.name}: holds {link} as a link, without its content. {hint}") from None
        # pyarrow's errors are of the last two kinds.
        except (tarfile.TarError, ValueError, OSError) as error:
            problem = f"is cut short or damaged ({str(error).strip().rstrip('.')})"
            raise InputError(f"{indexer.name}: {problem}. Copy it again, or remove it.") from None
    labels, codes = np.unique(np.array(indexer.labels, np.str_), return_inverse=True)
    samples, parts = np.array(indexer.samples, SAMPLE), np.array(indexer.parts, PART)
    classes = np.array(indexer.classes, np.str_)
    return ShardIndex(samples, parts[parts["samples"] > 0], labels, codes.astype(np.uint32), classes)


def is_parquet(name: str) -> bool:
    return name.lower().endswith(".parquet")


class _Indexer:
    def __init__(self, name: str, args: ShardsArgs, is_lenient: bool) -> None:
        self.name, self._args, self._is_lenient = name, args, is_lenient
        self.samples: list[tuple[int, ...]] = []
        self.parts: list[tuple[int, ...]] = []
        self.labels: list[str] = []
        self.classes: list[str] = []
        self._may_be_deep = False

    def read_tar(self, file: BinaryIO) -> None:
        args, digest, members = self._args, xxh3_64(), dict[str, slice]()
        for key, start, raw, members in formats.tar_samples(file):
            digest.update(raw)
            images = [args.inputs.lower()] if args.inputs else [x for x in members if is_image_name(f".{x}")]
            if len(images) > 1:
                self._only(images, "images", [f"{key}.{one}" for one in members], "inputs")
            image = members.get(images[0], slice(0, 0)) if len(images) == 1 else slice(0, 0)
            content = raw[image] or b"\0".join(raw[members[name]] for name in sorted(members))
            self._add(start, raw, image.start, raw[image], content)
            label = members.get((args.target or "cls").lower(), slice(0, 0))
            self.labels.append(raw[label].decode(errors="replace").strip())
        if not formats.is_at_end_of_tar(file):
            raise ValueError(f"no proper end follows its {len(self.samples):,} samples")
        if members and not any(length for *_, length, _ in self.samples):
            self._only([], "image", list(members), "inputs")
        self.parts.append((0, file.tell(), len(self.samples), 0, 0, digest.intdigest(), self._may_be_deep))

    def read_parquet(self, file: BinaryIO) -> None:
        from pyarrow import parquet

        args, metadata = self._args, parquet.read_metadata(file)
        schema = metadata.schema.to_arrow_schema()
        images = [one for one in formats.image_columns(schema) if args.inputs in (None, one)]
        column = self._only(images, "column(s) of images", schema.names, "inputs")
        named = formats.class_names(schema)
        usual = [one for one in schema.names if one.lower() in _LABEL_COLUMNS] or list(named)
        targets = [one for one in schema.names if one == args.target] if args.target else usual
        # A list of labels is no class.
        targets = [one for one in targets if not schema.field(one).type.num_fields]
        # With none, the split is one without labels.
        target = self._only(targets, "column(s) of labels", schema.names, "target") if targets else None
        self.classes = named.get(target or "", [])
        file.seek(-metadata.serialized_size - 8, 2)
        footer = file.read()
        for number in range(metadata.num_row_groups):
            if not (count := metadata.row_group(number).num_rows):
                continue
            start, size = formats.row_group_range(metadata.row_group(number))
            file.seek(start)
            table = formats.read_row_group(number, start, raw := file.read(size), footer)
            digest, at = xxh3_64_intdigest(raw), 0
            cells = table[column].to_pylist() if column else [None] * count
            for row, image in enumerate(map(formats.image_in, cells)):
                # Where the column is not compressed, an image can be read by itself.
                at = raw.find(image, at) if at >= 0 else at
                content = image or json.dumps(table.slice(row, 1).to_pylist(), default=str).encode()
                self._add(start + at, image * (at >= 0), 0, image, content)
            labels = table[target].to_pylist() if target else [None] * count
            # Hugging Face marks a test set's hidden labels with -1.
            hidden = (None, -1) if self.classes else (None,)
            self.labels += ("" if label in hidden else str(label).strip() for label in labels)
            self.parts.append((start, size, count, number, len(footer), digest, self._may_be_deep))
        if self.samples and not any(length for *_, length, _ in self.samples):
            self._only([], "images, only their paths,", schema.names, "inputs")

    def _add(self, start: int, raw: bytes, at: int, image: bytes, content: bytes) -> None:
        """`content` tells the sample from others, in any shard: its image, or else all that it has."""
        digest = xxh3_64_intdigest(content)
        self.samples.append((start, len(raw), xxh32_intdigest(raw), at, len(image), digest))
        is_shallow_png = image.startswith(b"\x89PNG") and image[24:25] != b"\x10"
        self._may_be_deep |= bool(image) and not (is_shallow_png or image.startswith((JPEG_MAGIC, b"RIFF")))

    def _only(self, found: list[str], what: str, among: list[str], key: str) -> str | None:
        if len(found) != 1 and not self._is_lenient:
            raise InputError(f"{self.name}: {formats.why_no_choice(found, what, among, key)}")
        return found[0] if len(found) == 1 else None
