"""crosstrain profile"""

from typing import Annotated

import typer

from framework.cli.common import ConfigArguments, choose_config, read_config, require_trust
from framework.host.system import ensure_user_name

_TUNE = "Also find the quickest workers, prefetch, pinning and preloading. It takes about a minute."
_WRITE = "Tune, and put the best into this system's platform_settings in CONFIG. Its comments stay."


def profile(
    arguments: ConfigArguments = None,
    tune: Annotated[bool, typer.Option("--tune", help=_TUNE)] = False,
    write: Annotated[bool, typer.Option("--write", help=_WRITE)] = False,
) -> None:
    """Show where a training step's time goes, and write a trace. It makes no run."""
    require_trust(*choose_config(arguments))
    name, config = read_config(arguments)
    ensure_user_name()
    from framework.host.allocator import keep_freed_memory
    from framework.workflows.profiling.profile import profile as run

    # As `train` does.
    keep_freed_memory()
    run(name, config, tune=tune or write, write=write)
