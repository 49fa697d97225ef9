"""A run of one lesson, from its settings to its `metrics.json`."""

import hashlib
import json
import time
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import distributions
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlhf_nb import notices
from rlhf_nb.errors import InputError
from rlhf_nb.files import read_json, remove, write_json
from rlhf_nb.runs import processes
from rlhf_nb.runs.launch.plan import check_comparable
from rlhf_nb.runs.lessons import LESSONS
from rlhf_nb.runs.lessons.common import OnTheDesk, Resumable, Training
from rlhf_nb.runs.lessons.schema import Compare
from rlhf_nb.runs.listing import beside_earlier
from rlhf_nb.runs.settings import resolve
from rlhf_nb.runs.storage.checkpoints import checkpoints, thin_out
from rlhf_nb.runs.storage.folder import FORMAT, finished, stale_inputs
from rlhf_nb.runs.storage.history import changed, next_aside, steps_unfinished, to_resume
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
        self.repeating = False  # a cell that was stopped is running again
        self.before_training: Callable[[], None] = lambda: None
        self._result: dict[str, Any] = {}  # what it has already finished with
        processes.DEVICE.wanted = settings.device
        notices.clear()
        super().__init__(lesson, settings)

    @property
    def goes_on(self) -> bool:
        """Whether work that is already on disk counts."""
        return self.repeating or (isinstance(self.settings, Resumable) and self.settings.resume)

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
                passed: dict[str, Any] = {
                    "profile": s.profile,
                    "output_dir": s.output_dir,
                    "seed": s.seed,
                }
                passed |= self._other_desk() | ({} if s.device == "auto" else {"device": s.device})
                stopped = to_resume(folder, lambda was: not changed(was, passed))
                if stopped and steps_unfinished(stopped) and not stale_inputs(stopped):
                    passed["resume"] = True
                execute(lesson, passed)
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
        """Begin a stretch of training, or go on with it if it was stopped or the run resumes."""
        from rlhf_nb.runs.training.stage import Stage  # not before: it imports torch

        self.before_training()
        if not self.goes_on:
            self.write(lambda: self._clear_if_finished(name))
        stage = Stage(self, name, optimiser, steps, steps_per_batch, state)
        if stage.step < steps:  # until now, a finished run was still as it finished
            self.write(lambda: (self.folder / "metrics.json").unlink(missing_ok=True))
        return stage

    def _clear_if_finished(self, stage: str) -> None:
        """A cell that trained to its end trains afresh. An unfinished stage is never cleared."""
        record, folder = (
            self.folder / "training" / f"{stage}.json",
            self.folder / "checkpoints" / stage,
        )
        saved = checkpoints(folder)
        if saved and len(read_json(record).get("history", ())) >= max(saved):
            print(f"{stage} had finished, so it trains again from its start.")
            for path in (record, *saved.values(), folder / "best"):
                remove(path)

    def finish(
        self, headline: Mapping[str, Any], history: Iterable[Mapping[str, Any]] = (), **more: Any
    ) -> None:
        """Write `metrics.json`, which marks the run as finished. `more` adds keys to it."""
        steps, lesson, s = list(history), LESSONS[self.lesson], self.settings
        self.before_training()

        def work() -> None:
            records = sorted(self.folder.glob("training/*.json"))
            digests = [read_json(path)["weights_sha256"] for path in records]
            self._tracker.close()
            for stage in self.folder.glob("checkpoints/*"):
                wanted = (
                    stage.name == lesson.main and isinstance(s, Training) and s.plain_checkpoints
                )
                keep_all = wanted or stage.name in lesson.paths
                thin_out(stage, main=stage.name == lesson.main, keep_all=keep_all)
            facts = read_json(self.folder / "run.json")
            if meant := " and ".join(facts.get("accepted_changes", ())):
                notices.warn(
                    "changed", f"{meant} changed on the way, so earlier steps had another."
                )
            result = json.dumps([headline, steps, digests], default=str).encode()
            metrics = {
                "format": FORMAT,
                "lesson": self.lesson,
                "profile": self.settings.profile,
                "settings": self.settings.model_dump(mode="json"),
                "versions": _versions(),
                "seconds": round(time.perf_counter() - self._started - self._waited, 1),
                "processes": processes.count(),
                "used": facts["used"],
                "fingerprint": hashlib.sha256(result).hexdigest()[:16],
                "headline": headline,
                **notices.kept(),
                **more,
                "history": steps,
            }
            if self._result and self._result["fingerprint"] != metrics["fingerprint"]:
                write_json(next_aside(self.folder) / "metrics.json", self._result)
            write_json(self.folder / "metrics.json", metrics)
            self._result = metrics
            notices.print_counts()
            print(beside_earlier(self.folder), end="")

        self.write(work)
        self.release()
        if self._failed_push:
            raise self._failed_push


def _versions() -> dict[str, str]:
    return {name: d.version for name in _LIBRARIES for d in islice(distributions(name=name), 1)}
