"""The command that writes shards."""

from typing import Annotated

from typer import Argument, Option

from framework.cli.common import split_run_arguments
from framework.host.errors import sanitize

_FOLDER = "Images in class folders, as data.source=folder reads them; or shards, to shuffle anew."
_SAMPLES = "The samples in a shard. By default about 100 MB of them, and fewer for small data."


def pack(
    folder: Annotated[str, Argument(metavar="FOLDER", help=_FOLDER)],
    output: Annotated[str, Argument(metavar="OUTPUT", help="A new folder.")],
    samples: Annotated[int | None, Option("--samples", min=1, help=_SAMPLES)] = None,
    seed: Annotated[int, Option("--seed", help="Decides the shuffle.")] = 0,
) -> None:
    """Write images as shuffled tar shards, for data.source=shards."""
    from framework.tools.pack import pack as write_shards

    for name in folder, output:
        split_run_arguments(name, None)
    print(sanitize(write_shards(folder, output, samples, seed)))
