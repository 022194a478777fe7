"""`crosstrain replay`: runs one batch of a run again."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from framework.config.load import locate_setting_errors
from framework.config.schema import Config
from framework.data.batching import GivenBatchSampler
from framework.data.source import DataSplits
from framework.engine.callbacks import CallbackList
from framework.engine.checkpoint import Checkpoints, DamagedError, file_checksum, read_checkpoint, verify
from framework.engine.debug import debug_mode
from framework.engine.devices import BEFORE_TRAINING, explain_gpu_errors, out_of_memory_hint, torch_settings
from framework.engine.distributed import Ranks, join_ranks
from framework.engine.evaluator import RunningMeans
from framework.engine.precision import tf32_flags
from framework.engine.prefetch import BatchPrefetcher, sample_namer
from framework.engine.trainer import StepResult, Trainer
from framework.engine.update import NOT_FINITE_HINT
from framework.host.errors import InputError, ResumeError, RunError
from framework.host.files import host_path
from framework.host.processes import StopSignals
from framework.inference.load import InferenceRequest, check_trust, config_for, folder_and_checkpoint
from framework.runs.build import build_trainer
from framework.runs.loaders import batch_sizes_of, recorded_data, source_of
from framework.runs.resume import LoadedCheckpoint, find_checkpoint
from framework.runs.run_dir import RunFolder

log = logging.getLogger("crosstrain")


@contextmanager
def replaying(request: InferenceRequest, step: int, split: str) -> Iterator[Callable[[], str]]:
    """Yield a function that runs the batch. It raises the batch's error, or else returns a message."""
    folder, _ = folder_and_checkpoint(request)
    config = _config_of(folder, request)
    check_trust(folder, request)
    assert config.run.threads != "auto"
    assert config.training.precision != "auto"
    with (
        locate_setting_errors(config),
        join_ranks(config.run) as ranks,
        torch_settings(config.run.threads, config.run.deterministic, fixed_shapes=False),
        explain_gpu_errors(config, BEFORE_TRAINING),
        tempfile.TemporaryDirectory(prefix="crosstrain-", ignore_cleanup_errors=True) as scratch,
    ):
        source = source_of(config, recorded=recorded_data(folder))
        if split not in source.splits:
            raise InputError(f"argument --split: can't be {split}. The run has: {', '.join(source.splits)}.")
        # A step starts from the weights of the one before it, and scoring follows its step.
        before = step - (split == "train")
        saved = _checkpoint_up_to(folder, before)
        trainer = _restore_trainer(config, source, host_path(scratch), ranks, saved)
        weights = "the first weights"
        if saved:
            weights = f"the weights of {saved.name}, after step {trainer.progress.step:,}"
        if split == "test":
            trainer.state.load_final_weights()
        if trainer.state.final_checkpoint == "best":
            weights = f"the best weights, from step {trainer.state.monitor.best_step:,}"
        try:
            with debug_mode(config), tf32_flags(config.training.precision):
                is_exact = trainer.progress.step == before
                yield partial(_replay, trainer, step, split, weights, is_exact)
        finally:
            for loader in trainer.loaders.values():
                loader.close()


def _config_of(folder: RunFolder, request: InferenceRequest) -> Config:
    """The run's config, changed to run in this process alone and with `run.debug`."""
    record = folder.record() or {}
    if not record["starts"]:
        raise InputError(f"{folder.path}: its run has not started to train, so there is nothing to replay.")
    config = config_for(folder, record, request)
    training, here = config.training, config.training.platform_settings.here
    # Each rank's part of a batch has become an accumulation step, which a task with its own step can't have.
    did_not_accumulate = record["settings"]["training"]["accumulation_steps"] == 1
    if did_not_accumulate and config.task.is_callable and not request.sets("training.accumulation_steps"):
        training.accumulation_steps = 1
    if config.run.threads == "auto":
        config.run.threads = 1
    if training.precision == "auto":
        training.precision = "fp32"
    here.num_workers, here.preload, config.run.compile = 0, False, False
    config.run.debug = config.run.debug or not request.sets("run.debug")
    return config


def _checkpoint_up_to(folder: RunFolder, step: int) -> LoadedCheckpoint | None:
    """The latest intact checkpoint at or before `step`. Unlike a resume, it renames nothing."""

    def read(path: Path) -> LoadedCheckpoint:
        verify(path)
        # A best.pt that was lost and written again holds only weights.
        if "progress" not in (state := read_checkpoint(path)):
            raise DamagedError("it holds no training state")
        return LoadedCheckpoint(path.name, state, [])

    checksums = {path: file_checksum(path) for path in reversed(Checkpoints(folder.path).files())}
    steps = {path: stored.step for path, stored in checksums.items() if stored and stored.step <= step}
    return find_checkpoint(steps, steps.__getitem__, read)[0]


def _restore_trainer(
    config: Config, source: DataSplits, scratch: Path, ranks: Ranks, saved: LoadedCheckpoint | None
) -> Trainer:
    def attempt(config: Config) -> Trainer:
        trainer = build_trainer(config, source, scratch, ranks, [], StopSignals(), saved)
        CallbackList(trainer.state.callbacks).send(trainer.event("start"))
        if saved:
            trainer.state.load_state_dict(saved.state, [], lenient=True)
        return trainer

    try:
        # Callbacks may log or upload, which a replay must not.
        return attempt(config.model_copy(update={"callbacks": []}))
    except ResumeError:
        if not config.callbacks:
            raise
    log.warning("The checkpoint does not fit the bare model, so the callbacks get their start event.")
    return attempt(config)


def _replay(trainer: Trainer, step: int, split: str, weights: str, is_exact: bool) -> str:
    """Run one training step, or one split's evaluation. `is_exact`: the weights are those that it had."""
    epoch, position = _epoch_and_position(trainer, step) if split == "train" else (0, 0)
    what = f"step {step:,}, in epoch {epoch}" if split == "train" else f"the {split} set"
    log.warning("Replaying %s, with %s.", what, weights)
    config, can_accumulate = trainer.run.config, not trainer.task_members.step
    try:
        with explain_gpu_errors(config, out_of_memory_hint(config, 1, can_accumulate)):
            scores = _train(trainer, step, epoch, position) if split == "train" else _score(trainer, split)
    except Exception as error:
        if trainer.checks.finding:
            error.add_note(trainer.checks.finding)
        raise
    loss = scores.get(f"{split}/loss")
    message = f"It did not fail this time{'' if loss is None else f': the loss is {loss:.4g}'}."
    if not is_exact:
        hint = "For the very weights, resume the run with run.checkpoint_every_steps=1, then replay."
        message += f"\nUnless you have fixed it, the failure may need the weights of that step. {hint}"
    return message


def _epoch_and_position(trainer: Trainer, step: int) -> tuple[int, int]:
    """The step's epoch, and the position of its first sample in that epoch."""
    progress, size = trainer.progress, trainer.run.config.training.batch_size
    epoch, position = (progress.epoch + 1, 0) if progress.epoch_done else (progress.epoch, progress.position)
    ahead, total = step - 1 - progress.step, trainer.run.total_steps
    if isinstance(sampler := trainer.loaders["train"].sampler, GivenBatchSampler):
        # Its epochs may differ in their number of batches.
        training = trainer.run.config.training
        while epoch <= (training.epochs or epoch) and step <= (training.max_steps or step):
            sampler.set_epoch(epoch - 1)
            if ahead < len(sizes := sampler.batch_sizes(position)):
                return epoch, position + sum(sizes[:ahead])
            epoch, position, ahead = epoch + 1, 0, ahead - len(sizes)
        total = step - 1 - ahead if step <= (training.max_steps or step) else training.max_steps
    if total and step > total:
        raise InputError(f"argument --step: can't be {step}. The run ends with step {total}.")
    # Each epoch ends with a checkpoint, so this goes further only if that one has since been removed.
    if per_epoch := progress.steps_per_epoch:
        left = len(batch_sizes_of(trainer.loaders["train"], position) or ())
        if ahead >= left:
            epochs, ahead = divmod(ahead - left, per_epoch)
            epoch, position = epoch + 1 + epochs, 0
    return epoch, position + ahead * size


def _train(trainer: Trainer, step: int, epoch: int, position: int) -> dict[str, float]:
    prefetcher, means = BatchPrefetcher(trainer.loaders["train"], trainer.ranks), RunningMeans()
    batch = next(prefetcher.batches(epoch, position), None)
    if batch is None:
        hint = "A stream's step can be replayed only while the checkpoint before it is kept."
        raise InputError(f"argument --step: epoch {epoch} has no batch for step {step}. {hint}")
    samples, micro_batches = batch
    log.warning("It has the %s.", prefetcher.name_samples(position, samples, limit=16))
    trainer.start_step(step - 1, micro_batches)
    if trainer.finish_step(means) is StepResult.NOT_FINITE:
        raise RunError(f"The loss or its gradient is not finite. {NOT_FINITE_HINT}")
    return means.means(trainer.ranks, "train")


def _score(trainer: Trainer, split: str) -> dict[str, float]:
    model, loader = trainer.state.model_to_evaluate(), trainer.loaders[split]
    trainer.state.optimizer_modes.eval()
    names = sample_namer(loader)
    return trainer.evaluator.score(model, split, trainer.checks.watch(loader, names), names=names)
