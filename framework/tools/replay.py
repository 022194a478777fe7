"""`crosstrain replay`: runs one batch of a run again."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from framework.config.load import locate_setting_errors
from framework.config.schema import Config
from framework.data.batching import MicroBatch
from framework.data.source import DataSplits
from framework.engine.callbacks import CallbackList
from framework.engine.checkpoint import Checkpoints, DamagedError, file_checksum, read_checkpoint, verify
from framework.engine.debug import debug_mode
from framework.engine.devices import BEFORE_TRAINING, explain_gpu_errors, out_of_memory_hint, torch_settings
from framework.engine.distributed import Ranks, join_ranks
from framework.engine.evaluator import RunningMeans
from framework.engine.precision import tf32_flags
from framework.engine.prefetch import BatchPrefetcher, sample_namer
from framework.engine.trainer import Trainer, restore_state
from framework.engine.update import NOT_FINITE_HINT
from framework.host.errors import InputError, ResumeError, RunError
from framework.host.files import host_path
from framework.host.processes import StopSignals
from framework.inference.load import InferenceRequest, config_for, folder_and_checkpoint, may_run_its_code
from framework.runs.build import build_trainer, recorded_data, source_of
from framework.runs.rank import name_samples
from framework.runs.resume import LoadedCheckpoint
from framework.runs.run_dir import RunFolder

log = logging.getLogger("crosstrain")


@contextmanager
def replaying(request: InferenceRequest, step: int, split: str) -> Iterator[Callable[[], str]]:
    """Gives a function that runs the batch. It raises what the batch does, or else says how it went."""
    folder, _ = folder_and_checkpoint(request)
    config = _config_of(folder, request)
    may_run_its_code(folder, request)
    assert config.run.threads != "auto"
    assert config.training.precision != "auto"
    with (
        locate_setting_errors(config),
        join_ranks(config.run) as ranks,
        torch_settings(config.run.threads, config.run.deterministic, fixed_shapes=False),
        explain_gpu_errors(config, BEFORE_TRAINING),
        tempfile.TemporaryDirectory(prefix="crosstrain-", ignore_cleanup_errors=True) as scratch,
    ):
        source = source_of(config, settled=recorded_data(folder))
        if split not in source.splits:
            raise InputError(f"argument --split: can't be {split}. The run has: {', '.join(source.splits)}.")
        # A step starts from the weights of the one before it, and scoring follows its step.
        before = step - (split == "train")
        saved = _checkpoint_up_to(folder, before)
        loop = _restored(config, source, host_path(scratch), ranks, saved)
        weights = (
            f"the weights of {saved.name}, after step {loop.progress.step:,}"
            if saved
            else "the first weights"
        )
        if split == "test":
            loop.take_final_weights()
        if loop.final_checkpoint == "best":
            weights = f"the best weights, from step {loop.monitor.best_step:,}"
        try:
            with debug_mode(config), tf32_flags(config.training.precision):
                yield _Replay(loop, step, split, weights, is_exact=loop.progress.step == before).run
        finally:
            for loader in loop.loaders.values():
                loader.close()


def _config_of(folder: RunFolder, request: InferenceRequest) -> Config:
    record = folder.record() or {}
    if not record["starts"]:
        raise InputError(f"{folder.path}: its run has not started to train, so there is nothing to replay.")
    config = config_for(folder, record, request)
    training, here = config.training, config.training.platform_settings.here
    # Each rank's share has become an accumulation step, which a task with its own step can't have.
    had_none = record["settings"]["training"]["accumulation_steps"] == 1
    if had_none and ":" in config.task.name and not request.sets("training.accumulation_steps"):
        training.accumulation_steps = 1
    if config.run.threads == "auto":
        config.run.threads = 1
    if training.precision == "auto":
        training.precision = "fp32"
    here.num_workers, here.preload, config.run.compile = 0, False, False
    config.run.debug = config.run.debug or not request.sets("run.debug")
    return config


def _checkpoint_up_to(folder: RunFolder, step: int) -> LoadedCheckpoint | None:
    """Not Checkpoints.newest(), which renames those that are damaged."""
    steps = {path: seal.step for path in Checkpoints(folder.path).files() if (seal := file_checksum(path))}
    for path in sorted(steps, key=lambda path: (steps[path], path.name), reverse=True):
        with suppress(DamagedError):
            if steps[path] <= step:
                verify(path)
                # A best.pt that was lost and written again holds only weights.
                if "progress" in (state := read_checkpoint(path)):
                    return LoadedCheckpoint(path.name, state, [])
    return None


def _restored(
    config: Config, source: DataSplits, scratch: Path, ranks: Ranks, saved: LoadedCheckpoint | None
) -> Trainer:
    def attempt(config: Config) -> Trainer:
        loop = build_trainer(config, source, scratch, ranks, [], StopSignals(), saved)
        CallbackList(loop.callbacks).send(loop.event("start"))
        if saved:
            restore_state(loop, saved.state, [], lenient=True)
        return loop

    try:
        # Callbacks may log or upload, which a replay must not.
        return attempt(config.model_copy(update={"callbacks": []}))
    except ResumeError:
        if not config.callbacks:
            raise
    log.warning("The checkpoint does not fit the bare model, so the callbacks get their start event.")
    return attempt(config)


class _Replay:
    def __init__(self, loop: Trainer, step: int, split: str, weights: str, is_exact: bool) -> None:
        self._loop, self._step, self._split = loop, step, split
        self._weights, self._is_exact = weights, is_exact

    def run(self) -> str:
        loop, is_training = self._loop, self._split == "train"
        epoch, position = self._place() if is_training else (0, 0)
        what = f"step {self._step:,}, in epoch {epoch}" if is_training else f"the {self._split} set"
        log.warning("Replaying %s, with %s.", what, self._weights)
        config, can_accumulate = loop.run.config, not hasattr(loop.run.task, "step")
        try:
            with explain_gpu_errors(config, out_of_memory_hint(config, 1, can_accumulate)):
                scores = self._train(epoch, position) if is_training else self._score()
        except Exception as error:
            name_samples(loop, error, self._split, position)
            raise
        lines = [f"It did not fail this time: the loss is {scores.get(f'{self._split}/loss', 0):.4g}."]
        if not self._is_exact:
            cure = "For the very weights, resume the run with run.checkpoint_every_steps=1, then replay."
            lines.append(f"Unless you have mended it, the fault may need the weights of that step. {cure}")
        return "\n".join(lines)

    def _place(self) -> tuple[int, int]:
        """The step's epoch, and its first sample's position in that."""
        progress, size = self._loop.progress, self._loop.run.config.training.batch_size
        epoch, position = (
            (progress.epoch + 1, 0) if progress.epoch_done else (progress.epoch, progress.position)
        )
        ahead, total = self._step - 1 - progress.step, self._loop.run.total_steps
        if total and self._step > total:
            raise InputError(f"argument --step: can't be {self._step}. The run ends with step {total}.")
        # Each epoch ends with a checkpoint, so this goes further only if that one has since been removed.
        if each := progress.steps_per_epoch:
            left = each - -(-position // size)
            if ahead >= left:
                epochs, ahead = divmod(ahead - left, each)
                epoch, position = epoch + 1 + epochs, 0
        return epoch, position + ahead * size

    def _train(self, epoch: int, position: int) -> dict[str, float]:
        loop, tally = self._loop, RunningMeans()
        feed = BatchPrefetcher(loop.loaders["train"], loop.ranks)
        batch: tuple[int, Iterator[MicroBatch]] | None = next(feed.batches(epoch, position), None)
        if batch is None:
            cure = "A stream's step can be replayed only while the checkpoint before it is kept."
            raise InputError(f"argument --step: epoch {epoch} has no batch for step {self._step}. {cure}")
        samples, parts = batch
        log.warning("It has the %s.", feed.name_samples(position, samples, most=16))
        if not loop.stepper.step(self._step - 1, parts, tally) and not loop.stepper.was_empty:
            raise RunError(f"The loss or its gradient is not finite. {NOT_FINITE_HINT}")
        return tally.means(loop.ranks, "train")

    def _score(self) -> dict[str, float]:
        loop = self._loop
        if loop.average:
            loop.average.follow_settings()
        loop.stepper.modes.eval()
        loader = loop.loaders[self._split]
        parts = loop.stepper.checks.watch(loader)
        return loop.evaluator.score(loop.final_model, self._split, parts, names=sample_namer(loader))
