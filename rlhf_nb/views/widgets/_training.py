"""The training view: live while a stage runs, and step by step afterwards."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import ipywidgets as w
from IPython.display import display

from rlhf_nb.errors import InputError, nearest
from rlhf_nb.files import read_json, short_name
from rlhf_nb.training.stage import Stage
from rlhf_nb.views.widgets import _html as h
from rlhf_nb.views.widgets import _panel as ui
from rlhf_nb.views.widgets._curves import curves

_TITLE = "Training"
_REDRAW_SECONDS = 1.0
_COLOURINGS = {
    "advantage": "Advantage: how much better things went after each token than was expected.",
    "kl": "KL: log π − log π_start for each token.",
    "value": "Value: the return that was expected before each token.",
}

Record = Mapping[str, Any]


def _rollouts(samples: Sequence[Record], colouring: str) -> str:
    scale = h.largest(value for sample in samples for value in sample[colouring])
    rows = (
        [
            h.said(h.text(sample["prompt"], 160)),
            h.said(h.tinted(sample["tokens"], sample[colouring], scale)),
            h.score(sample["reward"]),
        ]
        for sample in samples
    )
    return h.table(["Prompt", "Reply", "Reward"], rows) + h.legend(scale, _COLOURINGS[colouring])


def _compared(group: Record) -> str:
    """One of GRPO's groups."""
    scale = h.largest(group["advantages"])
    columns = zip(group["replies"], group["rewards"], group["advantages"], strict=True)
    rows = ([h.said(h.text(r, 400)), h.score(x), h.signed_bar(a, scale)] for r, x, a in columns)
    return h.said(h.text(group["prompt"], 300)) + h.table(["Reply", "Reward", "Advantage"], rows)


def _group(group: Record) -> str:
    if "advantages" in group:
        return _compared(group)
    roles = {group["chosen"]: "▲ chosen", group["rejected"]: "▼ rejected"}
    roles |= dict.fromkeys(group.get("also_rejected", ()), "▼ rejected")
    tie = h.soft(" No reply outscores another, so no pair.") if group["chosen"] is None else ""
    return h.said(h.text(group["prompt"], 300) + tie) + h.cards(
        h.card(
            roles.get(i, "unused"),
            h.text(reply, 400),
            h.figure("reward", h.score(reward)),
            best=i == group["chosen"],
        )
        for i, (reply, reward) in enumerate(zip(group["replies"], group["rewards"], strict=True))
    )


def _samples(details: Record, colouring: str = "advantage", group: int = 0) -> str:
    """A step's PPO rollouts, or one prompt's replies in DPO or GRPO."""
    if details.get("samples"):
        return _rollouts(details["samples"], colouring)
    groups = details.get("groups")
    return _group(groups[min(group, len(groups) - 1)]) if groups else ""


def live_view() -> Callable[[Stage], None]:
    """A `watch` for `Stage.track`. Make it in the cell that trains, where it takes its place."""
    if ui.headless():
        return lambda stage: None
    # It has no controls, so an output that is updated in place does all that a widget would.
    waiting = ui.static(_TITLE, "", "Waiting for the first step.")
    handle, drawn = display(waiting, raw=True, display_id=True), -_REDRAW_SECONDS

    def watch(stage: Stage) -> None:
        nonlocal drawn
        if handle and (stage.step == stage.steps or time.monotonic() - drawn >= _REDRAW_SECONDS):
            html = curves(stage.history, stage.step, stage.steps)
            html += _samples(stage.details[-1]) if stage.details else ""
            hint = f"{stage.name}, step {stage.step} of {stage.steps}"
            handle.update(ui.static(_TITLE, html, hint), raw=True)
            drawn = time.monotonic()

    return watch


def recorded_stages(folder: Path) -> dict[str, Path]:
    """A run's stages or, for a folder of runs, those of each finished one. Oldest first."""

    def of(lesson: Path) -> list[Path]:
        return sorted(lesson.glob("training/*.json"), key=lambda path: path.stat().st_mtime)

    lessons = [p.parent for p in sorted(folder.glob("*/metrics.json")) if not p.parent.suffix]
    return {path.stem: path for path in of(folder)} or {
        f"{lesson.name}/{path.stem}": path for lesson in lessons for path in of(lesson)
    }


def _read(path: Path) -> Record:
    record = read_json(path)
    if record.get("format", 1) > 1:
        raise InputError(f"{path} was written by a newer rlhf-nb. Upgrade to open it.")
    if not record.get("history"):
        raise InputError(f"{path} is gone, or records no steps. Run this cell again.")
    return record


def _credit(record: Path) -> str:
    """The reward and the model that the record's run was given."""
    used = read_json(record.parents[1] / "run.json").get("settings", {})
    named = used.get("reward") or used.get("reward_model")
    reward = short_name(named) if named else "the lesson's own" if "judge" in used else ""
    return h.credit(reward, short_name(used.get("model", "")))


def _details(record: Record, step: int) -> Record:
    return next((found for found in record.get("details", []) if found["step"] == step), {})


def training_view(folder: Path, stage: str | None = None) -> None:
    """Scrub through the stages in a lesson's folder, starting at `stage` or else the last one.

    Given `output_dir` itself, it offers every finished lesson's, named like `ppo/hacked`, and
    starts at PPO.
    """
    stages = recorded_stages(Path(folder))
    if not stages:
        display(ui.static(_TITLE, "", "Nothing has been trained here."), raw=True)
        return
    if stage is not None and stage not in stages:
        raise InputError(f"There is no stage {stage!r}. Did you mean {nearest(stage, stages)!r}?")
    usual = "ppo/ppo" if "ppo/ppo" in stages else list(stages)[-1]  # it has the most to look at
    stage, read = stage or usual, lru_cache(1)(_read)
    record = read(stages[stage])
    last = len(record["history"])
    first_state = (
        f"<div>{h.soft(f'{stage}, step {last} of {last}')}</div>"
        + curves(record["history"], last, last, picture=True)
        + _samples(_details(record, last))
        + _credit(stages[stage])
    )
    if ui.shown_headless(_TITLE, first_state):
        return

    panel = ui.Panel(_TITLE, "Drag through the run.", uses_models=False)
    picker = w.Dropdown(options=list(stages), value=stage)
    slider = w.IntSlider(last, min=1, max=last)
    colouring = w.Dropdown(options=[(text.split(":")[0], key) for key, text in _COLOURINGS.items()])
    group, result = w.BoundedIntText(1, min=1, max=1), panel.result
    extras = {
        "samples": ui.field("Colour tokens by", colouring),
        "groups": ui.field("Prompt", group),
    }

    def draw() -> None:
        now, step = read(stages[picker.value]), slider.value
        details = _details(now, step)
        for kind, field in extras.items():
            field.layout.display = None if kind in details else "none"
        group.max = max(len(details.get("groups", [])), 1)
        result.value = (
            curves(now["history"], step, len(now["history"]))
            + _samples(details, colouring.value, group.value - 1)
            + _credit(stages[picker.value])
        )

    def switch() -> None:
        with slider.hold_trait_notifications():
            slider.max = slider.value = len(read(stages[picker.value])["history"])
        draw()

    draw()
    panel.watch(switch, picker)
    panel.watch(draw, slider, colouring, group)
    panel.show(
        first_state,
        ui.row(ui.field("Stage", picker, 1.3), ui.field("Step", slider, 3), *extras.values()),
        panel.message,
        result,
    )
