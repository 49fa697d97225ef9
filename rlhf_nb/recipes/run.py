"""A lesson's run: the library's `Run` with a lesson's settings, and the runs that it builds on."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from rlhf_nb import notices
from rlhf_nb.course import output_folder
from rlhf_nb.errors import InputError
from rlhf_nb.files import public_setting, read_json, write_json
from rlhf_nb.recipes.lesson import MAY_CHANGE, Lesson, lessons
from rlhf_nb.settings import INPUTS, KEEPING, Settings, without
from rlhf_nb.spreadsheet import aligned
from rlhf_nb.training import Run, processes
from rlhf_nb.training.history import changed, earlier, steps_unfinished, stored_settings, to_resume
from rlhf_nb.training.saved import read_record

S = TypeVar("S", bound=Settings, covariant=True)
_OPTIONS = (
    *("resume", "save_every", "accept_changes", "plain_checkpoints"),
    *("tracker", "tracker_project", "push_to", "push_checkpoints"),
)


class LessonRun(Run, Generic[S]):
    """In `<output_dir>/<lesson>/`. `execute` runs a lesson that it needs and does not find."""

    def __init__(self, lesson: Lesson, settings: S, execute: Callable[..., Path]) -> None:
        self.lesson, self.settings, self._execute = lesson, settings, execute
        processes.DEVICE.wanted = settings.device
        options = {name: getattr(settings, name) for name in lesson.takes & {*_OPTIONS}}
        values = settings.model_dump(mode="json")
        super().__init__(
            settings.output_dir / lesson.name, values, may_change=MAY_CHANGE, **options
        )
        notices.expected.update(getattr(settings, "expected_warnings", ()))

    def __repr__(self) -> str:
        return f"<{self.name} on the {self.settings.profile} profile, seed {self.seed}>"

    def stage(self, name: str, optimiser: Any, steps: int, **given: Any) -> Any:
        """With what the lesson's record and settings say of this stage."""
        main = name == self.lesson.main
        options: dict[str, Any] = {"main": main}
        options |= {"eval_every": getattr(self.settings, "eval_every", None)}
        if name != "warm_start":  # which must be whole, to be the same start in every lesson
            options["minutes"] = getattr(self.settings, "minutes", None)
        if name in self.lesson.policies:
            self.holds["policies"][name] = self.lesson.policies[name]
        return super().stage(name, optimiser, steps, **options | given)

    def finish(self, *result: Any, **more: Any) -> None:
        try:
            super().finish(*result, **more)
        finally:
            if processes.rank() == 0:
                print(beside_earlier(self.folder), end="")

    def needs(self, name: str, fingerprint: str | None = None) -> Path:
        """The folder of an earlier lesson's run, which is made first if there is none.

        That is the run with this `fingerprint`, or the one that this run began with, or the one
        in `builds_on`, or else the latest with the default settings.
        """
        folder, began, key = self.folder.with_name(name), time.perf_counter(), f"lesson {name}"

        def work() -> Path:
            facts = read_json(self.folder / "run.json")
            wanted = fingerprint or (facts["used"].get(key) if self.resuming else None)
            runs = self._named(name) | finished_runs(folder)
            if wanted:
                found = next((path for path in runs if runs[path]["fingerprint"] == wanted), None)
            else:
                found = next(iter(self._named(name)), None) or self._default(folder)
            if not found:
                raise InputError(
                    f"The run of {name} that this one builds on is gone. Start afresh."
                )
            facts["used"][key] = read_record(found / "metrics.json")["fingerprint"]
            write_json(self.folder / "run.json", facts)
            return found

        self.rests_on(found := self.write(work))
        self.started += time.perf_counter() - began
        return found

    def _named(self, name: str) -> dict[Path, dict[str, Any]]:
        found: dict[Path, dict[str, Any]] = {}
        for given in getattr(self.settings, "builds_on", ()):
            beside = self.settings.output_dir / given
            path = beside if beside.is_dir() else output_folder(given)
            if not (metrics := read_record(path / "metrics.json")) and not self.resuming:
                raise InputError(f"builds_on names {given}, which is no finished run.")
            found |= {path: metrics} if metrics.get("lesson") == name else {}
        return found

    def _default(self, folder: Path) -> Path:
        s, name = self.settings, folder.name
        found = default_run(folder, s.profile, s.seed)
        if found and not (stale := stale_inputs(found)):
            if found != folder:
                print(f"Using the default run of {name}, which is in {found.name}/.")
            return found
        problem = "which has no finished run here"
        if found:
            problem = f"whose run is stale: {' and '.join(stale)} has changed since"
        elif finished_runs(folder):
            problem = "whose runs here have other settings (builds_on can name one)"
        print(f"This lesson needs {name}, {problem}. Running {name} first.")
        passed = {"profile": s.profile, "output_dir": s.output_dir, "seed": s.seed}
        unusual = self.lesson.differences(self.values).keys() & lessons()[name].takes
        passed |= {key: self.values[key] for key in unusual & {"rehearse", "device"}}
        stopped = to_resume(folder, lambda was: not changed(was, passed, KEEPING))
        if stopped and steps_unfinished(stopped) and not stale_inputs(stopped):
            passed |= {} if altered(name, stored_settings(stopped)) else {"resume": True}
        return self._execute(name, passed)


def altered(name: str, settings: Mapping[str, Any]) -> bool:
    """Whether a run with these settings is an experiment, and not the lesson as it comes."""
    return bool(without(lessons()[name].differences(dict(settings)), *KEEPING, "seed", "precision"))


def finished_runs(folder: Path) -> dict[Path, dict[str, Any]]:
    """The metrics of the whole runs that have had this folder, newest first."""
    whole = (path for path in (folder, *earlier(folder)) if (path / "run.json").is_file())
    found = {path: read_record(path / "metrics.json") for path in whole}
    return {path: metrics for path, metrics in found.items() if "fingerprint" in metrics}


def default_run(folder: Path, profile: str, seed: int | None = None) -> Path | None:
    """The lesson's latest run with the profile's own settings; with this seed, if there is one."""
    runs = {
        path: metrics["settings"]["seed"]
        for path, metrics in finished_runs(folder).items()
        if metrics["profile"] == profile and "retired" not in metrics
        if not altered(folder.name, metrics["settings"])
    }
    return min(runs, key=lambda path: runs[path] != seed, default=None)


def stale_inputs(folder: Path) -> list[str]:
    """The earlier lessons whose default run has had another result since this one used it."""
    record = read_record(folder / "metrics.json") or read_record(folder / "run.json")
    s, stale = record.get("settings", {}), []
    for key, was in {} if s.get("builds_on") else record.get("used", {}).items():
        name = key.removeprefix("lesson ")
        now = name != key and default_run(folder.with_name(name), s["profile"], s["seed"])
        stale += [name] if now and read_record(now / "metrics.json")["fingerprint"] != was else []
    return stale


def changed_settings(name: str, settings: dict[str, Any]) -> str:
    """Those that are not the profile's defaults, as they would be typed."""
    return ", ".join(
        f"{key} = {public_setting(value) if key in INPUTS else value!r}"
        for key, value in lessons()[name].differences(settings).items()
    )


def headline_text(metrics: Mapping[str, Any]) -> str:
    found = metrics.get("headline") or {}
    numbers = [found.get("before"), found.get("after"), *(found.get("gain_ci95") or [None] * 2)]
    if None in numbers[:2]:
        return ""
    claimed = None not in numbers and found.get("independent", True)
    gain = " (gain {2:+.2f} to {3:+.2f})" if claimed else ""
    return ("{0:.2f} → {1:.2f}" + gain).format(*numbers) + f", {found.get('name', 'held out')}"


def beside_earlier(folder: Path, most: int = 6) -> str:
    """A table of this run and the latest before it; nothing if it is the first."""
    rows = [["run", "held out", "settings that are not the defaults"]]
    for path in (folder, *earlier(folder)[:most]):
        try:
            if headline := headline_text(metrics := read_record(path / "metrics.json")):
                changes = changed_settings(folder.name, metrics.get("settings", {}))
                rows.append(
                    ["this run" if path == folder else path.name, headline, changes or "none"]
                )
        except InputError:  # a damaged run has nothing to compare
            continue
    return "\n".join(aligned(rows)) + "\n" if len(rows) > 2 else ""
