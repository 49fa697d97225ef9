"""A run of one lesson, from its settings to its `metrics.json`."""

import hashlib
import json
import shutil
import time
from collections.abc import Iterable, Mapping
from importlib.metadata import distributions
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlhf_nb.errors import InputError
from rlhf_nb.files import read_json, write_json
from rlhf_nb.runs import processes
from rlhf_nb.runs.launch.plan import check_comparable
from rlhf_nb.runs.lessons.schema import Compare, OnTheDesk, Resumable
from rlhf_nb.runs.settings import resolve
from rlhf_nb.runs.storage.folder import FORMAT, finished, stale_inputs
from rlhf_nb.runs.storage.keeper import Keeper, S

if TYPE_CHECKING:
    from rlhf_nb.runs.training.optimiser import Optimiser
    from rlhf_nb.runs.training.stage import Stage

_LIBRARIES = "rlhf-nb torch transformers trl peft accelerate datasets bitsandbytes".split()


class Run(Keeper[S]):
    """Checks the settings, then takes `<output_dir>/<lesson>/`, moving any earlier run aside."""

    def __init__(self, lesson: str, parameters: Mapping[str, Any] | None = None) -> None:
        settings = resolve(lesson, parameters or {})
        if isinstance(settings, Compare):
            check_comparable(settings, {})
        self._started, self._waited = time.perf_counter(), 0.0
        super().__init__(lesson, settings)

    def __repr__(self) -> str:
        return f"<{self.lesson} on the {self.settings.profile} profile, seed {self.settings.seed}>"

    def needs(self, lesson: str) -> Path:
        """The folder of an earlier lesson, which is run first if it is missing or stale."""
        folder, began = self.folder.with_name(lesson), time.perf_counter()

        def work() -> None:
            from rlhf_nb.runs.launch.execute import execute

            if problem := self._unusable(folder):
                print(f"This lesson needs {lesson}, {problem}. Running {lesson} first.")
                s = self.settings
                passed = {"profile": s.profile, "output_dir": s.output_dir, "seed": s.seed}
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
        if not isinstance(s := self.settings, OnTheDesk):
            return {}
        found: dict[str, Any] = {"desk": s.desk} if s.desk == "messages" else {}
        return found | ({"rehearse": True} if s.rehearse else {})

    def _unusable(self, folder: Path) -> str | None:
        metrics = finished(folder)
        if not metrics:
            return "which has no finished run here"
        if metrics["profile"] != self.settings.profile:
            return f"whose run here used the {metrics['profile']} profile"
        theirs, s = metrics.get("settings", {}), self.settings
        # A rubric can be asked of any evaluator, and a user's own inputs belong to neither desk.
        free = folder.name == "evaluator" or theirs.get("data") or theirs.get("reward_model")
        desk = theirs.get("desk", "messages")
        if isinstance(s, OnTheDesk) and not free and desk != s.desk:
            return f"whose run here used the desk's {desk}"
        if stale := stale_inputs(folder):
            return f"whose run is stale: {' and '.join(stale)} has changed since"
        return None

    def stage(
        self: "Run[Resumable]",
        name: str,
        optimiser: "Optimiser",
        steps: int,
        *,
        steps_per_batch: int = 1,
        **state: Any,
    ) -> "Stage":
        """Begin a stretch of training, or go on with it if the run is resuming."""
        from rlhf_nb.runs.training.stage import Stage  # not before: it imports torch

        if not self.settings.resume:  # the cell may be running for a second time
            self.write(lambda: shutil.rmtree(self.folder / "checkpoints" / name, True))
        stage = Stage(self, name, optimiser, steps, steps_per_batch, state)
        if stage.step < steps:  # until now, a finished run was still as it finished
            self.write(lambda: (self.folder / "metrics.json").unlink(missing_ok=True))
        return stage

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


def _versions() -> dict[str, str]:
    return {name: d.version for name in _LIBRARIES for d in islice(distributions(name=name), 1)}
