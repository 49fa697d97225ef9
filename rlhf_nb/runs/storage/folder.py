"""A lesson's output folder: who may write it, and what it was made from."""

import hashlib
import os
import threading
import uuid
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rlhf_nb.errors import InputError, explained
from rlhf_nb.files import read_json, write_json
from rlhf_nb.runs import processes

FORMAT = 1
# These change how long a run goes on or what is kept of it, but no step of the training.
_FREE_ON_RESUME = {
    "resume",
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


class Folder:
    """The right to write one lesson's folder.

    The lock is the operating system's, so it ends with its process. An idle kernel lets it go,
    and `claim` then notices if another run has taken the folder meanwhile.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.owner = path, os.environ.get("RLHF_NB_RUN_ID") or uuid.uuid4().hex
        with explained(f"output_dir cannot be {path.parent}", OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
        # A killed process holds its lock until its memory is freed, so wait a moment for that.
        self._lock = FileLock(path.with_name(f".{path.name}.lock"), timeout=2, thread_local=False)
        self._guard = threading.Lock()

    def open(self, settings: dict[str, Any], used: dict[str, str]) -> bool:
        """Take the folder, and say whether an earlier run goes on in it. If not, that is moved."""
        self._acquire()
        try:
            earlier = read_json(self.path / "run.json") if settings.get("resume") else {}
            resuming = bool(earlier) and not _unused(self.path)
            if resuming:
                _refuse_changes(earlier, settings, used)
            elif self.path.exists() and not _unused(self.path):
                names = (self.path.with_name(f"{self.path.name}.{n}") for n in count(1))
                moved = self.path.rename(next(name for name in names if not name.exists()))
                print(f"The earlier run is now in {moved.name}/.")
            if settings.get("resume") and not resuming:
                print(
                    f"There is nothing to resume in {self.path.name}/, so this run starts afresh."
                )
            used = (earlier["used"] if resuming else {}) | used
            facts = {"format": FORMAT, "owner": self.owner, "processes": processes.count()}
            write_json(self.path / "run.json", facts | {"settings": settings, "used": used})
        except BaseException:
            self.release()
            raise
        return resuming

    def claim(self) -> None:
        self._acquire()
        if read_json(self.path / "run.json").get("owner") != self.owner:
            self.release()
            raise InputError(
                f"Another run has taken over {self.path}. Run this notebook from the top."
            )

    def release(self) -> None:
        with self._guard:
            self._lock.release(force=True)

    def _acquire(self) -> None:
        try:
            with self._guard:
                self._lock.acquire()
        except Timeout:
            raise InputError(
                f"Another run is writing {self.path}. Wait for it, or choose another output_dir."
            ) from None


def _unused(folder: Path) -> bool:
    return folder.is_dir() and {path.name for path in folder.iterdir()} <= {"run.json"}


def stored_settings(folder: Path) -> dict[str, Any]:
    """The settings of the run that could be resumed in this folder, or nothing."""
    return {} if _unused(folder) else dict(read_json(folder / "run.json").get("settings", {}))


def _refuse_changes(
    earlier: dict[str, Any], settings: dict[str, Any], used: dict[str, str]
) -> None:
    was = {"desk": "messages"} | earlier["settings"] | {"processes": earlier["processes"]}
    now = settings | {"processes": processes.count()}
    changes = [
        f"{name} was {was[name]!r} and is now {value!r}"
        for name, value in now.items()
        if name not in _FREE_ON_RESUME and was.get(name, value) != value
    ] or [
        f"the content of {name} has changed"
        for name in used
        if earlier["used"].get(name, used[name]) != used[name]
    ]
    if changes:
        raise InputError(
            f"Cannot resume: {'; '.join(changes)}. Undo that, or start afresh without resume."
        )


def fingerprint(path: Path) -> str:
    """A short hash of a file, a model or a saved dataset. Files over 64 MB are sampled."""
    digest = hashlib.sha256()
    files = [*path.iterdir(), *path.glob("*/data-*.arrow")] if path.is_dir() else [path]
    for file in sorted(p for p in files if p.is_file()):
        size = file.stat().st_size
        digest.update(str(size).encode())
        with file.open("rb") as stream:
            for start in range(0, size, max(size // 64, 2**20)):
                stream.seek(start)
                digest.update(stream.read(2**20))
    return digest.hexdigest()[:16]


def finished(folder: Path) -> dict[str, Any]:
    """The `metrics.json` of a finished run, or nothing."""
    metrics = read_json(folder / "metrics.json")
    if metrics.get("format", FORMAT) > FORMAT:
        raise InputError(f"{folder} was written by a newer rlhf-nb. Upgrade to open it.")
    return metrics


def stale_inputs(folder: Path) -> list[str]:
    """The earlier lessons that have had another result since this one used them."""
    return [
        name.removeprefix("lesson ")
        for name, was in finished(folder).get("used", {}).items()
        if name.startswith("lesson ")
        and finished(folder.with_name(name.removeprefix("lesson "))).get("fingerprint", was) != was
    ]
