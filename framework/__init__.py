"""Crosstrain: experiment settings decide the result; platform settings decide only how fast it arrives."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from framework.config.load import load_config
    from framework.config.schema import Config
    from framework.data.source import Source
    from framework.engine.callbacks import Callback, Event, Run
    from framework.inference.functions import evaluate, export, predict
    from framework.loader.collate import PadCollate, check_batch
    from framework.loader.dataloader import PlatformAgnosticDataLoader
    from framework.loader.datasets import MappedDataset, PreloadedDataset
    from framework.loader.samplers import BalancedSampler, BucketBatchSampler
    from framework.loader.unpicklable import explain_pickle
    from framework.runs.loaders import make_loader
    from framework.runs.train import train
    from framework.tasks.base import Metric, Task

__version__ = "0.1.0"
__all__ = [
    "BalancedSampler",
    "BucketBatchSampler",
    "Callback",
    "Config",
    "Event",
    "MappedDataset",
    "Metric",
    "PadCollate",
    "PlatformAgnosticDataLoader",
    "PreloadedDataset",
    "Run",
    "Source",
    "Task",
    "check_batch",
    "evaluate",
    "explain_pickle",
    "export",
    "load_config",
    "make_loader",
    "predict",
    "train",
]

# Imported on use, so that `crosstrain check` and `--help` don't wait for torch.
_MODULES = {
    "BalancedSampler": "loader.samplers",
    "BucketBatchSampler": "loader.samplers",
    "Callback": "engine.callbacks",
    "Config": "config.schema",
    "Event": "engine.callbacks",
    "MappedDataset": "loader.datasets",
    "Metric": "tasks.base",
    "PadCollate": "loader.collate",
    "PlatformAgnosticDataLoader": "loader.dataloader",
    "PreloadedDataset": "loader.datasets",
    "Run": "engine.callbacks",
    "Source": "data.source",
    "Task": "tasks.base",
    "check_batch": "loader.collate",
    "evaluate": "inference.functions",
    "explain_pickle": "loader.unpicklable",
    "export": "inference.functions",
    "load_config": "config.load",
    "make_loader": "runs.loaders",
    "predict": "inference.functions",
    "train": "runs.train",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
