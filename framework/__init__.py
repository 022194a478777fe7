"""Crosstrain: experiment settings decide the result; platform settings decide only how fast it arrives."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from framework.config.load import load_config
    from framework.config.schema import Config
    from framework.loader.collate import PadCollate, check_batch
    from framework.loader.dataloader import PlatformAgnosticDataLoader
    from framework.loader.datasets import MappedDataset, PreloadedDataset
    from framework.loader.pickling import explain_pickle
    from framework.loader.samplers import BalancedSampler, BucketBatchSampler
    from framework.runs.build import make_loader
    from framework.runs.train import train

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
    "BalancedSampler": "loader.samplers",
    "BucketBatchSampler": "loader.samplers",
    "Config": "config.schema",
    "MappedDataset": "loader.datasets",
    "PadCollate": "loader.collate",
    "PlatformAgnosticDataLoader": "loader.dataloader",
    "PreloadedDataset": "loader.datasets",
    "check_batch": "loader.collate",
    "explain_pickle": "loader.pickling",
    "load_config": "config.load",
    "make_loader": "runs.build",
    "train": "runs.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
