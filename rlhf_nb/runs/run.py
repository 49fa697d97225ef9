"""A run of one lesson, from its settings to its `metrics.json`."""

import hashlib
import json
import re
import shutil
import time
from collections.abc import Callable, Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from rlhf_nb.errors import InputError
from rlhf_nb.files import atomic, read_json, write_json
from rlhf_nb.runs import processes
from rlhf_nb.runs.launch.plan import check_comparable
from rlhf_nb.runs.settings import resolve
from rlhf_nb.runs.storage.folder import FORMAT, Folder, fingerprint, finished, stale_inputs
from rlhf_nb.runs.storage.hub import check_push, push, write_card
from rlhf_nb.runs.storage.trackers import Tracker

if TYPE_CHECKING:
    from rlhf_nb.runs.training.optimiser import Optimiser
    from rlhf_nb.runs.training.stage import Stage

T = TypeVar("T")
_LIBRARIES = "rlhf-nb torch transformers trl peft accelerate datasets bitsandbytes".split()
_INPUTS = "model reward_model reward_base value_model evaluator data eval_data reward judge".split()


class Run:
    """Checks the settings, then takes `<output_dir>/<lesson>/`, moving any earlier run aside."""

    def __init__(self, lesson: str, parameters: Mapping[str, Any] | None = None) -> None:
        self.lesson, self.settings = lesson, resolve(lesson, parameters or {})
        if getattr(self.settings, "push_to", None):
            check_push(self.settings.push_to)
        if lesson == "compare":
            check_comparable(self.settings, {})
        self.folder: Path = self.settings.output_dir / lesson
        self._failed_push: InputError | None = None
        self._started, self._waited = time.perf_counter(), 0.0
        self._tracker = Tracker(self.settings, self.folder)
        self._folder = Folder(self.folder)
        settings = self.settings.model_dump(mode="json")
        self.resuming = processes.on_main(
            lambda: self._folder.open(
                settings, _local_inputs(settings, self.folder), processes.count()
            )
        )

    def __repr__(self) -> str:
        return f"<{self.lesson} on the {self.settings.profile} profile, seed {self.settings.seed}>"

    def write(self, work: Callable[[], T]) -> T:
        """Do work that writes the folder: in the first process only, and holding the lock."""

        def locked() -> T:
            self._folder.claim()
            try:
                return work()
            except OSError as error:
                raise InputError(
                    f"Could not write in {self.folder}: {error}. Mend that, then resume."
                ) from error

        return processes.on_main(locked)

    def save(self, model: Any, name: str) -> Path:
        """Save a model under this name in the run's folder."""

        def work() -> None:
            with atomic(self.folder / name) as draft:
                model.save(draft)

        self.write(work)
        return self.folder / name

    def needs(self, lesson: str) -> Path:
        """The folder of an earlier lesson, which is run first if it is missing or stale."""
        folder, began = self.folder.with_name(lesson), time.perf_counter()

        def work() -> None:
            from rlhf_nb.runs.launch.execute import execute

            if problem := self._unusable(folder):
                print(f"This lesson needs {lesson}, {problem}. Running {lesson} first.")
                passed = {k: getattr(self.settings, k) for k in ("profile", "output_dir", "seed")}
                execute(lesson, passed | self._other_desk())
            facts, key = read_json(self.folder / "run.json"), f"lesson {lesson}"
            now = finished(folder)["fingerprint"]
            if self.resuming and facts["used"].get(key, now) != now:
                raise InputError(
                    f"Cannot resume: {lesson} has been run again, with another result."
                )
            facts["used"][key] = now
            write_json(self.folder / "run.json", facts)

        self.write(work)
        self._waited += time.perf_counter() - began
        return folder

    def _other_desk(self) -> dict[str, Any]:
        """The settings that keep a lesson which this one needs on the same rows."""
        s = dict(self.settings)
        found = {"desk": "messages"} if s.get("desk") == "messages" else {}
        return found | ({"rehearse": True} if s.get("rehearse") else {})

    def _unusable(self, folder: Path) -> str | None:
        metrics = finished(folder)
        if not metrics:
            return "which has no finished run here"
        if metrics["profile"] != self.settings.profile:
            return f"whose run here used the {metrics['profile']} profile"
        theirs, ours = metrics.get("settings", {}), dict(self.settings)
        # A rubric can be asked of any evaluator, and a user's own inputs belong to neither desk.
        free = folder.name == "evaluator" or theirs.get("data") or theirs.get("reward_model")
        if "desk" in ours and not free and (desk := theirs.get("desk", "messages")) != ours["desk"]:
            return f"whose run here used the desk's {desk}"
        if stale := stale_inputs(folder):
            return f"whose run is stale: {' and '.join(stale)} has changed since"
        return None

    def stage(
        self,
        name: str,
        optimiser: "Optimiser",
        steps: int,
        *,
        steps_per_batch: int = 1,
        **state: Any,
    ) -> "Stage":
        """Begin a stretch of training, or go on with it if the run is resuming."""
        from rlhf_nb.runs.training.stage import Stage

        if not self.settings.resume:  # the cell may be running for a second time
            self.write(lambda: shutil.rmtree(self.folder / "checkpoints" / name, True))
        stage = Stage(self, name, optimiser, steps, steps_per_batch, state)
        if stage.step < steps:  # until now, a finished run was still as it finished
            self.write(lambda: (self.folder / "metrics.json").unlink(missing_ok=True))
        return stage

    def log(self, stage: str, stats: dict[str, Any]) -> None:
        if processes.rank() == 0:
            self._tracker.log(stage, stats)

    def finish(
        self, headline: Mapping[str, Any], history: Iterable[Mapping[str, Any]] = (), **more: Any
    ) -> None:
        """Write `metrics.json`, which marks the run as finished. `more` adds keys to it."""
        steps = list(history)

        def work() -> None:
            records = sorted(self.folder.glob("training/*.json"))
            digests = [read_json(path)["weights_sha256"] for path in records]
            self._tracker.close()
            result = json.dumps([headline, steps, digests], default=str).encode()
            metrics = {
                "format": FORMAT,
                "lesson": self.lesson,
                "profile": self.settings.profile,
                "settings": self.settings.model_dump(mode="json"),
                "versions": _versions(),
                "seconds": round(time.perf_counter() - self._started - self._waited, 1),
                "processes": processes.count(),
                "used": read_json(self.folder / "run.json")["used"],
                "fingerprint": hashlib.sha256(result).hexdigest()[:16],
                "headline": headline,
                **more,
                "history": steps,
            }
            write_json(self.folder / "metrics.json", metrics)

        self.write(work)
        self.release()
        if self._failed_push:
            raise self._failed_push

    def push(self, name: str, kind: Any = "model") -> None:
        """Give a saved result its card and, if `push_to` is set, send it to the Hub.

        A failure does not stop the run: `finish` raises it, once all is saved.
        """
        s, folder = self.settings, self.folder / name
        named = {key: getattr(s, key, None) for key in _INPUTS}
        facts = {key: _public(value) for key, value in named.items() if value}
        facts |= {"lesson": self.lesson, "profile": s.profile, "seed": s.seed}

        def work() -> None:
            write_card(folder, kind=kind, title=f"rlhf-nb {self.lesson}: {name}", facts=facts)
            if s.push_to:
                print(f"Pushed to {push(folder, s.push_to, kind=kind)}")

        try:
            self._failed_push = None
            self.write(work)
        except InputError as error:
            self._failed_push = error
            print(error)

    def release(self) -> None:
        """Let go of the folder's lock. The next write takes it again."""
        self._folder.release()


def _public(value: str | list[str]) -> str:
    """Names for a card, which must not give away local folders."""
    values = [value] if isinstance(value, str) else value
    return ", ".join(Path(v).name if Path(v).is_absolute() else v for v in values)


def _local_inputs(settings: dict[str, Any], folder: Path) -> dict[str, str]:
    """A fingerprint for each setting that names something on this machine."""
    used = {}
    for name in _INPUTS:
        value = settings.get(name) or []
        named = [value] if isinstance(value, str) else value
        paths = [Path(re.sub(r"(?<=\.py):\w+$", "", each)) for each in named]
        if any(path.is_relative_to(folder) for path in paths):
            raise InputError(
                f"{name} lies in {folder}, which this run would replace. Choose another output_dir."
            )
        if prints := [fingerprint(path) for path in paths if path.is_absolute()]:
            used[name] = "+".join(prints)
    return used


def _versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return versions
