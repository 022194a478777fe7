"""How far a run has got. With the seed, this decides every batch that is still to come."""

from dataclasses import dataclass, field


@dataclass
class Progress:
    step: int = 0
    # From 1; 0 before the first.
    epoch: int = 0
    samples: int = 0
    # Samples of this epoch, over all ranks, so that it means the same under any cut of the batches.
    position: int = 0
    epoch_done: bool = True
    # The latest steps that were validated and logged.
    scored_step: int = 0
    logged_step: int = 0
    skipped_steps: int = 0
    # Those left out because the task counted nothing in their batch.
    empty_steps: int = 0
    first_loss: float | None = None
    # Of the means of the epochs.
    highest_loss: float = 0.0
    # Of a stream: the checksum of this epoch's samples so far, and whether its epochs depend on earlier ones.
    stream_checksum: tuple[int, float] | None = None
    stream_remembers: bool = False
    # The names of those that `data.on_error` has passed over, each once.
    skipped_samples: list[str] = field(default_factory=list)
    # The fault of each sample that was found to have spoilt a step, by its name.
    culprits: dict[str, str] = field(default_factory=dict)
    steps_per_epoch: int | None = None
    # Steps beyond those that the epochs so far would take now, if the batch size or data changed on the way.
    extra_steps: int = 0
    seconds: float = 0.0
    # Of the latest epoch that has ended.
    metrics: dict[str, float] = field(default_factory=dict)

    def begin_epoch(self) -> None:
        self.epoch, self.position, self.epoch_done = self.epoch + 1, 0, False
        self.stream_checksum = None

    def take_step(self, samples: int) -> None:
        self.step += 1
        self.samples += samples
        self.position += samples

    def take_back_step(self, samples: int) -> None:
        self.step -= 1
        self.samples -= samples
        self.position -= samples
