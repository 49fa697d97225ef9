"""Runs side by side: a lesson's earlier ones, and all those in a folder."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rlhf_nb.errors import InputError
from rlhf_nb.files import public_name, read_json, remove
from rlhf_nb.runs.launch.plan import aligned
from rlhf_nb.runs.lessons import LESSONS
from rlhf_nb.runs.settings import differences
from rlhf_nb.runs.storage.folder import finished
from rlhf_nb.runs.storage.history import earlier, steps_unfinished


def changed_settings(lesson: str, settings: Mapping[str, Any]) -> str:
    """Those that are not the profile's defaults, as they would be typed."""
    return ", ".join(
        f"{name} = {public_name(value) if isinstance(value, str) else value!r}"
        for name, value in differences(lesson, settings).items()
    )


def _headline(metrics: Mapping[str, Any]) -> str:
    found = metrics.get("headline") or {}
    numbers = [found.get("before"), found.get("after"), *found.get("gain_ci95", [None] * 2)]
    if None in numbers[:2]:
        return ""
    gain = "" if None in numbers else " (gain {2:+.2f} to {3:+.2f})"
    return ("{0:.2f} → {1:.2f}" + gain).format(*numbers) + f", {found['name']}"


def beside_earlier(folder: Path, most: int = 6) -> str:
    """A table of this run and the latest before it; nothing if it is the first."""
    rows = [["run", "held out", "settings that are not the defaults"]]
    for path in (folder, *earlier(folder)[:most]):
        try:
            if headline := _headline(metrics := finished(path)):
                changes = changed_settings(folder.name, metrics.get("settings", {}))
                rows.append(["this run" if path == folder else path.name, headline, changes])
        except InputError:  # a damaged run has nothing to compare
            continue
    return "\n".join(aligned(rows)) + "\n" if len(rows) > 2 else ""


@dataclass
class Listed:
    path: Path
    state: str
    headline: str
    size: int
    inputs: str  # its settings as text, in which the paths that it uses can be found


def list_runs(root: Path) -> list[Listed]:
    if not root.is_dir():
        raise InputError(f"There is no folder {root}.")
    return [_describe(path) for path in _run_folders(root.resolve())]


def _run_folders(root: Path) -> Iterator[Path]:
    named = re.fullmatch(r"(\w+)(\.\d+)?", root.name)
    if (
        named
        and named[1] in LESSONS
        and any((root / f).is_file() for f in ("run.json", "metrics.json"))
    ):
        yield root
        return
    for path in sorted(root.iterdir()):
        if path.is_dir() and not path.is_symlink() and not path.name.startswith("."):
            yield from _run_folders(path)


def _describe(path: Path) -> Listed:
    size = sum(file.lstat().st_size for file in path.rglob("*") if file.is_file())
    try:
        metrics, facts = finished(path), read_json(path / "run.json")
    except InputError:
        return Listed(path, "unreadable", "", size, "")
    state = "finished" if metrics else "unfinished"
    if path.suffix and not steps_unfinished(path):
        # The last finished run of a lesson is not superseded by one that has yet to finish.
        current = path.with_suffix("")
        line = (current, *earlier(current))
        newest = next((p for p in line if (p / "metrics.json").is_file()), None)
        state = state if newest == path else "superseded"
    elif not path.suffix and _locked(path):
        state = "running"
    inputs = "\n".join(f"{value}{os.sep}" for value in facts.get("settings", {}).values())
    return Listed(path, state, _headline(metrics), size, inputs)


def _locked(path: Path) -> bool:
    lock = path.with_name(f".{path.name}.lock")
    try:
        if lock.exists():
            FileLock(lock).acquire(timeout=0).lock.release()
    except Timeout:
        return True
    return False


def runs_report(root: Path, *, remove_superseded: bool = False) -> str:
    """A row for each run under `root`. A superseded one that another names as its input stays."""
    runs, rows = list_runs(root), [["run", "state", "MB", "held out"]]
    spare = 0
    for run in runs:
        needed = any(f"{run.path}{os.sep}" in other.inputs for other in runs if other is not run)
        if run.state == "superseded" and needed:
            run.state = "superseded, but in use"
        elif run.state == "superseded":
            spare += run.size
            if remove_superseded:
                remove(run.path)
                run.state = "removed"
        name = os.path.relpath(run.path, root.resolve())
        rows.append([name, run.state, f"{run.size / 1e6:,.0f}", run.headline])
    if not runs:
        return f"There is no run in {root}."
    total = f"{sum(run.size for run in runs) / 1e6:,.0f} MB in all"
    fate = "were freed" if remove_superseded else "would be freed by --remove-superseded"
    return "\n".join([*aligned(rows), "", f"{total}, of which {spare / 1e6:,.0f} MB {fate}."])
