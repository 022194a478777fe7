"""Crosstrain: experiment settings decide the result; platform settings decide only how fast it arrives."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from framework.config.load import load_config
    from framework.config.schema import Config
    from framework.loader.explain import explain_pickle
    from framework.loader.loader import PlatformAgnosticDataLoader
    from framework.loader.tools.checks import check_batch
    from framework.loader.tools.mapped import MappedDataset
    from framework.loader.tools.padding import PadCollate
    from framework.loader.tools.preloaded import PreloadedDataset
    from framework.loader.tools.samplers import BalancedSampler, BucketBatchSampler
    from framework.workflows.loaders import make_loader
    from framework.workflows.train import train

__version__ = "0.1.0"
__all__ = [
    "BalancedSampler",
    "BucketBatchSampler",
    "Config",
    "MappedDataset",
    "PadCollate",
    "PlatformAgnosticDataLoader",
    "PreloadedDataset",
    "check_batch",
    "explain_pickle",
    "load_config",
    "make_loader",
    "train",
]

# Imported on use, so that `crosstrain check` and `--help` don't wait for torch.
_HOMES = {
    "BalancedSampler": "loader.tools.samplers",
    "BucketBatchSampler": "loader.tools.samplers",
    "Config": "config.schema",
    "MappedDataset": "loader.tools.mapped",
    "PadCollate": "loader.tools.padding",
    "PlatformAgnosticDataLoader": "loader.loader",
    "PreloadedDataset": "loader.tools.preloaded",
    "check_batch": "loader.tools.checks",
    "explain_pickle": "loader.explain",
    "load_config": "config.load",
    "make_loader": "workflows.loaders",
    "train": "workflows.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
