"""A lesson's runs in one `output_dir`: the current one, and those that were moved aside."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rlhf_nb.files import read_json
from rlhf_nb.runs.lessons.common import INPUTS
from rlhf_nb.runs.paths import without_function
from rlhf_nb.runs.storage.checkpoints import checkpoints

# These change how long a run goes on or what is kept of it, but no step of the training.
_FREE_ON_RESUME = {
    "resume",
    "accept_changes",
    "device",
    "rehearse",
    "steps",
    "passes",
    "examples",
    "save_every",
    "output_dir",
    "push_to",
    "push_checkpoints",
    "tracker",
    "tracker_project",
    "plain_checkpoints",
}


def earlier(folder: Path) -> list[Path]:
    """The runs that were moved aside from this folder, newest first."""
    found = (p for p in folder.parent.glob(f"{folder.name}.*") if re.fullmatch(r"\.\d+", p.suffix))
    return sorted(found, key=lambda path: -int(path.suffix[1:]))


def next_aside(folder: Path) -> Path:
    last = max((int(path.suffix[1:]) for path in earlier(folder)), default=0)
    return folder.with_name(f"{folder.name}.{last + 1}")


def unused(folder: Path) -> bool:
    return folder.is_dir() and {path.name for path in folder.iterdir()} <= {"run.json"}


def stored_settings(folder: Path) -> dict[str, Any]:
    """The settings of the run that could be resumed in this folder, or nothing."""
    return {} if unused(folder) else dict(read_json(folder / "run.json").get("settings", {}))


def steps_unfinished(folder: Path) -> int:
    """The steps that an unfinished run has saved, over all its stages. For a finished one, 0."""
    if (folder / "metrics.json").exists():
        return 0
    return sum(max(checkpoints(stage), default=0) for stage in folder.glob("checkpoints/*"))


def changed(was: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The settings that keep one run from going on as the other. A local input may move."""

    def without_place(value: Any) -> Any:
        if isinstance(value, list):
            return [without_place(each) for each in value]
        local = isinstance(value, str) and os.path.isabs(value)
        return ("local", value.removeprefix(without_function(value))) if local else value

    was, free = {"desk": "messages", **was}, {*_FREE_ON_RESUME, *now.get("accept_changes", ())}
    return [
        name
        for name, value in now.items()
        if name in was and name not in free and was[name] != value
        if name not in INPUTS or without_place(was[name]) != without_place(value)
    ]


def to_resume(folder: Path, fits: Callable[[dict[str, Any]], bool]) -> Path | None:
    """The run to go on with: the folder's own, unless an unfinished one that `fits` got further.

    So a stopped run is still found after a start without `resume` has moved it aside.
    """
    own = stored_settings(folder)
    if own and (folder / "metrics.json").exists() and fits(own):
        return folder
    stopped = {p: stored_settings(p) for p in (folder, *earlier(folder)) if steps_unfinished(p)}
    if fitting := [path for path, was in stopped.items() if was and fits(was)]:
        alike = (path for path in fitting if not changed(stopped[path], stopped[fitting[0]]))
        return max(alike, key=steps_unfinished)
    return folder if own else None
