"""How a shard is identified, wherever it is."""

from typing import NamedTuple

from framework.host.errors import StorageError


class Shard(NamedTuple):
    # The POSIX path from the root.
    name: str
    size: int
    # The ETag, or a local file's time. A copy elsewhere has another, so no result may depend on it.
    version: str

    def check(self, root: str, size: int, version: str) -> None:
        """Raise unless the file is as it was listed."""
        if (size, version) != (self.size, self.version):
            is_short = size < self.size
            problem = f"been cut short, to {size:,} of {self.size:,} bytes," if is_short else "changed"
            raise StorageError(f"{root}/{self.name}: has {problem} since it was listed. Restore it.")


# A shard, an offset in it, and a number of bytes.
Range = tuple[Shard, int, int]
