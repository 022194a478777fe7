"""The `wandb` callback. The child process imports this module, so it must not import torch."""

import json
import math
import os
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from framework.host.files import host_path
from framework.report.run_files import StoredRun, is_number, redact, section
from framework.report.tracker import Sync, SyncJob, TrackerReport

# By default wandb also uploads crash reports, output, code, the command line and facts about the machine.
_SEND_NOTHING_ELSE = {
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_CONSOLE": "off",
    "WANDB_SAVE_CODE": "false",
    "WANDB_DISABLE_GIT": "true",
    "WANDB_HOST": "",
    "WANDB_SAGEMAKER_DISABLE": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_SAVE_REQUIREMENTS": "false",
}
# 255 is what wandb itself reports after Ctrl+C.
_EXIT_CODES = {"finished": 0, "failed": 1, "interrupted": 255}


class WandbReport(TrackerReport):
    title = "wandb"

    def __init__(self, project: str | None = None, entity: str | None = None, samples: bool = False) -> None:
        super().__init__("wandb", lambda job: WandbSync(job, project, entity), samples)


class WandbSync(Sync):
    id_file = "wandb.json"
    # Each attempt to open the run may leave a folder. Once it is open, wandb retries by itself.
    seconds_to_retry = 300

    def __init__(self, job: SyncJob, project: str | None, entity: str | None) -> None:
        super().__init__(job)
        self._project, self._entity = project, entity
        self._new_id = secrets.token_hex(8)
        self._run: Any = None
        self._lines_sent = 0

    def variables(self) -> Mapping[str, str]:
        # wandb also reads WANDB_X_NAME as WANDB__NAME, and the user may have set that.
        return {
            name: one
            for name, one in _SEND_NOTHING_ELSE.items()
            if name.replace("_X_", "__") not in os.environ
        }

    def catch_up(self, on_progress: Callable[[], None]) -> None:
        # wandb takes each step only once, and the last line may still get test scores or a callback's values.
        self._send_lines(self._metric_lines()[:-1], on_progress)

    def finish(self, status: str, on_progress: Callable[[], None]) -> str:
        self._send_lines(self._metric_lines(), on_progress)
        if self._run.disabled:
            return "it is disabled, so nothing was logged"
        import wandb

        run, files = self._run, host_path(self._run.dir)
        summary = StoredRun(self._folder, self._folder.name, hide_test=False).summary
        scores, monitor = section(summary, "metrics"), section(summary, "monitor")
        best = {f"best/{monitor['name']}": monitor["best"]} if is_number(monitor.get("best")) else {}
        run.summary.update({**_with_nan(scores), **best, "status": status})
        place = f"this is the run {redact(run.url or '')}"
        if run.offline:
            place = f"it is offline. To upload the run, pass {files.parent} to `wandb sync`"
        try:
            # In a folder of their own, since wandb has a config.yaml too.
            (files / "crosstrain").mkdir(exist_ok=True)
            for name, text in self._artifacts():
                (files / "crosstrain" / name).write_bytes(text.encode())
                run.save(str(files / "crosstrain" / name), base_path=str(files))
        finally:
            on_progress()
            run.finish(exit_code=_EXIT_CODES[status])
            # Only this waits until wandb's own process has written its file. Ours is killed next.
            wandb.teardown()
        return place

    def _send_lines(self, lines: list[bytes], on_progress: Callable[[], None]) -> None:
        """Each start sends the whole log, as a kill may have lost any part. wandb drops the steps it has."""
        if self._run is None:
            self._open_run(on_progress)
        for text in lines[self._lines_sent :]:
            line = json.loads(text)
            step, _ = line.pop("step"), line.pop("format")
            self._run.log(_with_nan(line), step=step, commit=True)
            self._lines_sent += 1
            on_progress()

    def _open_run(self, on_progress: Callable[[], None]) -> None:
        # A script's own wandb.init() leaves this, and we would then share its process and its settings.
        os.environ.pop("WANDB_SERVICE", None)
        import wandb

        chosen = wandb.setup().settings
        on_progress()
        # One id can't hold all of a sweep's trials.
        given_id = None if self._sweep else chosen.run_id
        stored_id = self._stored_id()
        run_id = given_id or stored_id or self._new_id
        self._store_id(run_id)
        self._run = wandb.init(
            project=self._project or chosen.project or "crosstrain",
            entity=self._entity,
            id=run_id,
            # An id that the user gave may be another run's, which only their WANDB_RESUME may continue.
            resume=None if given_id and given_id != stored_id else "allow",
            name=chosen.run_name or self._folder.relative_to(self._sweep or self._folder.parent).as_posix(),
            group=chosen.run_group or (self._sweep.name if self._sweep else None),
            # Not through WANDB_DIR: wandb would then miss the file that `wandb offline` has written.
            dir=os.environ.get("WANDB_DIR") or self._job.folder,
            config=_redacted(self._job.settings),
            settings=wandb.Settings(symlink=False),
        )
        self._run.summary["status"] = "running"


def _with_nan(metrics: Mapping[str, float | None]) -> dict[str, float]:
    return {name: math.nan if value is None else value for name, value in metrics.items()}


def _redacted(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {redact(name): _redacted(one) for name, one in value.items()}
    if isinstance(value, list):
        return list(map(_redacted, value))
    return redact(value) if isinstance(value, str) else value
