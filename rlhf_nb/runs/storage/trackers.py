"""Logging to TensorBoard or Weights & Biases, through Accelerate's trackers."""

import json
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rlhf_nb.errors import InputError
from rlhf_nb.runs.lessons.common import Settings, Training


class Tracker:
    """Does nothing unless the `tracker` setting asks for one. It starts at the first step."""

    def __init__(self, settings: Settings, folder: Path) -> None:
        self.kind, self.project = "none", ""
        if isinstance(settings, Training):
            self.kind, self.project = settings.tracker, settings.tracker_project
        self.settings, self.folder = settings, folder
        self._tracker: Any = None
        if self.kind != "none" and not find_spec(self.kind):
            raise InputError(f"tracker={self.kind} needs `pip install {self.kind}`.")

    def log(self, stage: str, stats: dict[str, Any]) -> None:
        if self.kind == "none":
            return
        self._tracker = self._tracker or self._start()
        numbers = {f"{stage}/{k}": v for k, v in stats.items() if isinstance(v, int | float)}
        samples = stats.get("samples")
        if self.kind == "tensorboard":
            # It reads text as Markdown, where an indented line is shown as it is.
            lines = [f"    {json.dumps(sample, ensure_ascii=False)}" for sample in samples or ()]
            text = {f"{stage}/samples": "\n".join(lines)} if lines else {}
            self._tracker.log(numbers | text, step=stats["step"])
            return
        # W&B drops a step lower than the last one, and each stage counts from 1.
        self._tracker.run.define_metric(f"{stage}/*", step_metric=f"{stage}/step")
        self._tracker.log(numbers)
        if samples:
            rows = [list(sample.values()) for sample in samples]
            self._tracker.log_table(f"{stage}/samples", list(samples[0]), rows)

    def close(self) -> None:
        if self._tracker:
            self._tracker.finish()
            self._tracker = None

    def _start(self) -> Any:
        import torch
        from accelerate import PartialState, tracking

        PartialState(cpu=self.settings.device == "cpu" or not torch.cuda.is_available())
        if self.kind == "tensorboard":
            tracker = tracking.TensorBoardTracker(self.project, self.folder / "tensorboard")
        else:
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
            config = self.settings.model_dump(mode="json")
            tracker = tracking.WandBTracker(self.project, dir=str(self.folder), config=config)
        tracker.start()
        return tracker
