"""One process's part in a run: resolve `auto`, assemble, fit, and write the summary."""

import logging
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from framework import __version__
from framework.config.load import placing_faults
from framework.config.schema import Config
from framework.data.images import Images
from framework.engine.checkpoints import weights_sha256
from framework.engine.devices import choose_precision, choose_threads, torch_settings
from framework.engine.loop import Loop
from framework.engine.ranks import Ranks, join_ranks
from framework.host.errors import InputError, Interrupted
from framework.host.processes import StopSignals
from framework.host.system import os_name
from framework.report.console import ConsoleReport
from framework.report.json_files import MetricsFile, write_summary
from framework.report.tensorboard import TensorBoardReport
from framework.workflows.assemble import assemble
from framework.workflows.loaders import source_of
from framework.workflows.run_folder import RunFolder, error_line


class Outcome(NamedTuple):
    summary: dict[str, Any]
    # One that came too late to stop the run counts too: the caller must not start another.
    signal: int


def run_rank(config: Config, signals: StopSignals, folder: RunFolder | None = None) -> Outcome:
    """`folder` comes from our own launcher, which then answers for it. Otherwise the main rank claims one."""
    with placing_faults(config), join_ranks(config.run) as ranks, _quiet_unless(ranks.is_main):
        answers_for_folder = folder is None and ranks.is_main
        folder = folder or _claim_together(config, ranks)
        try:
            with placing_faults(config):
                outcome = _train(config, folder, ranks, signals)
        except BaseException as error:
            if answers_for_folder:
                folder.note_failure(error)
            raise
    if outcome.signal and answers_for_folder:
        folder.note_failure(Interrupted(outcome.signal))
    return outcome


def _claim_together(config: Config, ranks: Ranks) -> RunFolder:
    """A refusal reaches every rank, or the others would each report a broken connection."""
    outcome: RunFolder | InputError | None = None
    try:
        outcome = RunFolder.claim(config) if ranks.is_main else None
    except InputError as refusal:
        outcome = refusal
    outcome = ranks.gather(outcome)[0]
    if isinstance(outcome, InputError):
        raise outcome
    assert outcome is not None
    return outcome


def _train(config: Config, folder: RunFolder, ranks: Ranks, signals: StopSignals) -> Outcome:
    started = time.monotonic()
    threads = choose_threads(config.run)
    config = config.model_copy(deep=True)
    config.run.threads = threads
    config.training.precision = ranks.gather(choose_precision(config.training.precision, ranks.device))[0]
    if ranks.is_main:
        folder.write_config(config)
    with torch_settings(threads, config.run.deterministic, fixed_shapes=":" not in config.data.source):
        with ranks.first_alone():
            source = source_of(config)
        unit = "images" if isinstance(source.splits["train"], Images) else "samples"
        reports = [MetricsFile(), TensorBoardReport(), ConsoleReport(unit)] if ranks.is_main else []
        loop = assemble(config, source, folder.path, ranks, reports, signals)
        parameters = sum(p.numel() for p in loop.run.model.parameters() if not is_lazy(p))
        loop.run.summary.update(parameters=parameters, data=source.facts, platform=_platform(loop))
        try:
            return _fit(loop, started)
        finally:
            for loader in loop.loaders.values():
                loader.close()


def _fit(loop: Loop, started: float) -> Outcome:
    try:
        loop.fit()
    except BaseException as error:
        # The first error is the one to report.
        with suppress(Exception):
            _conclude(loop, started, error)
        raise
    # Every rank waits for the summary: a launcher ends them all when one of them exits.
    summary = loop.ranks.gather(_conclude(loop, started))[0]
    return Outcome(summary, *loop.ranks.highest(loop.signals.received))


def _conclude(loop: Loop, started: float, error: BaseException | None = None) -> dict[str, Any]:
    run, monitor = loop.run, loop.monitor
    run.summary["platform"]["workers"] = loop.loaders["train"].stats.workers
    failed = error is not None and not isinstance(error, KeyboardInterrupt)
    run.summary = {
        "status": "failed" if failed else "interrupted" if error or loop.signal else "finished",
        "steps": loop.step,
        "epochs": loop.epoch,
        "weights_sha256": None if error else weights_sha256(loop.final_model.state_dict()),
        "metrics": loop.metrics,
        "monitor": {"name": monitor.name, "best": monitor.best, "step": monitor.best_step},
        "final_checkpoint": loop.final_checkpoint,
        "stopped_early": run.stop_reason,
        "error": error_line(error) if error and failed else None,
        "seconds": round(time.monotonic() - started, 3),
        "run_dir": run.dir.as_posix(),
        **run.summary,
    }
    try:
        return write_summary(run.dir, run.summary) if run.is_main else {}
    finally:
        loop.emit("end", loop.metrics)


def _platform(loop: Loop) -> dict[str, Any]:
    config, device = loop.run.config, loop.run.device
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "precision": config.training.precision,
        "processes": loop.ranks.size,
        "threads": config.run.threads,
        "workers": loop.loaders["train"].num_workers,
        "os": os_name(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "crosstrain": __version__,
    }


@contextmanager
def _quiet_unless(is_main: bool) -> Iterator[None]:
    """A notice is given once, not by every rank."""
    log = logging.getLogger("crosstrain")
    log.disabled = not is_main
    try:
        yield
    finally:
        log.disabled = False
