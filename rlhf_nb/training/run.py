"""A run: the folder, checkpoints, exact resuming and trackers of any training script."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import distributions
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from rlhf_nb import notices
from rlhf_nb.errors import InputError, explained
from rlhf_nb.files import (
    atomic,
    fingerprint,
    public_setting,
    read_json,
    remove,
    without_function,
    write_json,
)
from rlhf_nb.records import prompt_key
from rlhf_nb.training import processes
from rlhf_nb.training.checkpoints import checkpoints, thin_out
from rlhf_nb.training.folder import Folder
from rlhf_nb.training.history import next_aside
from rlhf_nb.training.hub import check_push, push, write_card
from rlhf_nb.training.saved import FORMAT, run_around, trained_on
from rlhf_nb.training.trackers import Tracker

if TYPE_CHECKING:
    from rlhf_nb.training.optimiser import Optimiser
    from rlhf_nb.training.stage import Stage

T = TypeVar("T")
_LIBRARIES = "rlhf-nb torch transformers trl peft accelerate datasets bitsandbytes".split()


class Run:
    """Takes `folder`, and moves any earlier run in it aside, unless it is to `resume` that.

    `settings` is whatever decides the result. A resumed run must have the same, but for those that
    `may_change`. The files that they name must be the same too, but for `accept_changes`.
    In a `with` block, the run finishes by itself.
    """

    def __init__(
        self,
        folder: str | Path,
        settings: Mapping[str, Any] | None = None,
        *,
        resume: bool = False,
        seed: int = 0,
        save_every: int = 50,
        may_change: Collection[str] = ("steps",),
        accept_changes: Collection[str] = (),
        plain_checkpoints: bool = False,
        tracker: str = "none",
        tracker_project: str = "rlhf-nb",
        push_to: str | None = None,
        push_checkpoints: bool = False,
    ) -> None:
        self.folder = Path(folder).expanduser().resolve()
        self.name = self.folder.name
        self.values = json.loads(json.dumps({"seed": seed, **(settings or {})}, default=_plain))
        self.seed, self.save_every = self.values["seed"], save_every
        self.plain_checkpoints, self.push_checkpoints = plain_checkpoints, push_checkpoints
        self.holds: dict[str, Any] = {"models": {}, "policies": {}}  # for `SavedRun`
        self.goes_on, self.push_to = resume, push_to  # `goes_on`: work that is on disk counts
        self.before_training: Callable[[], None] = lambda: None
        self.started = time.perf_counter()
        self._stages: dict[str, bool] = {}  # whether each is a main one
        self._history: list[dict[str, Any]] = []
        self._result: dict[str, Any] = {}  # what it has already finished with
        self._failed_push: InputError | None = None
        notices.clear()
        if push_to:
            check_push(push_to)
        self.tracker = Tracker(tracker, tracker_project, self.values, self.folder)
        self._folder = Folder(self.folder)
        self.inputs = local_inputs(self.values, may_change)
        paths = [path for named in self.inputs.values() for path in named]
        if inside := [path for path in paths if path.is_relative_to(self.folder)]:
            raise InputError(
                f"{inside[0]} lies in {self.folder}, which this run would replace. "
                "Choose another output_dir."
            )

        def begin() -> bool:
            facts = {"settings": self.values, "may_change": sorted(may_change)}
            facts["used"] = fingerprints(self.inputs)
            return self._folder.open(facts, resume, accept_changes)

        self.resuming = processes.on_main(begin)
        for path in paths:
            self.rests_on(path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if not (failure or self._result):
                self.finish()
        finally:
            self.release()

    def write(self, work: Callable[[], T]) -> T:
        """Do work that writes the folder: in the first process only, and holding the lock."""

        def locked() -> T:
            self._folder.claim()
            failure = f"Could not write in {self.folder}"
            with explained(failure, OSError, remedy="Mend that, then resume."):
                return work()

        return processes.on_main(locked)

    def stage(
        self,
        name: str,
        optimiser: "Optimiser",
        steps: int,
        *,
        steps_per_batch: int = 1,
        eval_every: int | None = None,
        minutes: float | None = None,
        main: bool = True,
        **state: Any,
    ) -> "Stage":
        """Begin a stretch of training, or go on with it if it was stopped or the run resumes.

        It ends early after `minutes`. `state` is whatever else must survive an interruption. A
        finished run can extend a `main` stage.
        """
        from rlhf_nb.training.stage import Stage  # not before: it imports torch

        self.before_training()
        if not self.goes_on:
            self.write(lambda: self._clear_if_finished(name))
        self._stages[name] = main
        stage = Stage(
            self,
            name,
            optimiser,
            steps,
            steps_per_batch,
            eval_every,
            minutes,
            main,
            state,
        )
        if stage.step < stage.steps:  # until now, a finished run was still as it finished
            self.write(lambda: (self.folder / "metrics.json").unlink(missing_ok=True))
        self._history = stage.history if main else self._history
        return stage

    def _clear_if_finished(self, stage: str) -> None:
        """A cell that trained to its end trains afresh. An unfinished stage is never cleared."""
        record = self.folder / "training" / f"{stage}.json"
        saved = checkpoints(folder := self.folder / "checkpoints" / stage)
        if saved and len(read_json(record).get("history", ())) >= max(saved):
            print(f"{stage} had finished, so it trains again from its start.")
            for path in (record, *saved.values(), folder / "best"):
                remove(path)

    def trains_on(self, prompts: Iterable[str]) -> None:
        """Note these prompts, by their hashes, so that no later measure counts them as held out."""
        self._note_trained({prompt_key(prompt) for prompt in prompts})

    def _note_trained(self, keys: set[str]) -> None:
        file = self.folder / "trained_on.json"

        def work() -> None:
            write_json(file, {"prompts": sorted({*read_json(file).get("prompts", ()), *keys})})

        if keys:
            self.write(work)

    def rests_on(self, source: str | Path) -> None:
        """If `source` lies in another run, leave word there that this one still needs it."""
        if (other := run_around(source)) and other != self.folder and processes.rank() == 0:
            with suppress(OSError), (other / "used_by.txt").open("a", encoding="utf-8") as file:
                print(self.folder, file=file)

    def save(self, model: Any, name: str | None = None, **facts: Any) -> Path:
        """Save a model in the run's folder, and note what it is. `facts` may give its `role`."""
        facts = model.describe() | facts
        folder = self.folder / (name := name or facts["role"])

        def work() -> None:
            with atomic(folder) as draft:
                model.save(draft)

        self.write(work)
        if (start := Path(facts.get("start", ""))).is_absolute():
            if start.is_relative_to(self.folder):
                facts["start"] = start.relative_to(self.folder).as_posix()
            else:
                facts["start_fingerprint"] = fingerprint(start)
                self.rests_on(start)
                self._note_trained(trained_on(start))
        self.holds.setdefault("loading", facts.pop("loading", {}))
        self.holds["models"][name] = facts
        return folder

    def samples_by(self, sampling: Any) -> None:
        """Note the `Sampling` with which `versus`, `export` and the workbench are to go on."""
        self.holds["sampling"] = asdict(sampling)

    def push(self, name: str, kind: Any = "model") -> None:
        """Give a saved result its card and, if `push_to` is set, send it to the Hub.

        A failure does not stop the run: `finish` raises it, once all is saved.
        """
        shown = ("model", "reward_model", "reward", "judge", "data", "eval_data", "profile", "seed")
        facts = {key: public_setting(self.values[key]) for key in shown if key in self.values}
        facts = {key: value for key, value in facts.items() if value is not None}

        def work() -> None:
            folder = self.folder / name
            write_card(folder, kind=kind, title=f"rlhf-nb {self.name}: {name}", facts=facts)
            if self.push_to:
                print(f"Pushed to {push(folder, self.push_to, kind=kind)}")

        try:
            self._failed_push = None
            self.write(work)
        except InputError as error:
            self._failed_push = error
            print(error)

    def finish(
        self,
        headline: Mapping[str, Any] | None = None,
        history: Iterable[Mapping[str, Any]] | None = None,
        **more: Any,
    ) -> None:
        """Write `metrics.json`, which marks the run as finished. `more` adds keys to it."""
        steps = list(self._history if history is None else history)
        self.before_training()

        def work() -> None:
            records = sorted(self.folder.glob("training/*.json"))
            digests = [read_json(path)["weights_sha256"] for path in records]
            self.tracker.close()
            for name, main in self._stages.items():
                keep_all = main and self.plain_checkpoints
                thin_out(self.folder / "checkpoints" / name, main=main, keep_all=keep_all)
            facts = read_json(self.folder / "run.json")
            if meant := " and ".join(facts.get("accepted_changes", ())):
                notices.warn(
                    "changed", f"{meant} changed on the way, so earlier steps had another."
                )
            result = json.dumps([headline, steps, digests], default=str).encode()
            metrics = {
                "format": FORMAT,
                "lesson": self.name,
                "profile": self.values.get("profile"),
                "settings": self.values,
                "versions": {
                    n: d.version for n in _LIBRARIES for d in islice(distributions(name=n), 1)
                },
                "seconds": round(time.perf_counter() - self.started, 1),
                "processes": processes.count(),
                "used": facts["used"],
                "fingerprint": hashlib.sha256(result).hexdigest()[:16],
                "headline": headline or {},
                "holds": self.holds,
                **notices.kept(),
                **more,
                "history": steps,
            }
            if self._result and self._result["fingerprint"] != metrics["fingerprint"]:
                write_json(next_aside(self.folder) / "metrics.json", self._result)
            files = (p.relative_to(self.folder) for p in self.folder.rglob("*") if p.is_file())
            wrote = sorted(path.as_posix() for path in files if path.parts[0] != "checkpoints")
            write_json(self.folder / "run.json", facts | {"wrote": wrote})
            write_json(self.folder / "metrics.json", metrics)
            notices.print_counts()
            self._result = metrics

        self.write(work)
        self._result = self._result or {"fingerprint": None}  # in the other processes
        self.release()
        if self._failed_push:
            raise self._failed_push

    def give_back(self) -> None:
        """After refused input: if nothing was trained, the run that was moved aside returns."""
        self._folder.give_back()

    def release(self) -> None:
        """Let go of the folder's lock. The next write takes it again."""
        self._folder.release()


def _plain(value: Any) -> str:
    return str(value.resolve() if isinstance(value, Path) else value)


def local_inputs(settings: Mapping[str, Any], less: Collection[str]) -> dict[str, list[Path]]:
    """The files and folders on this machine that each setting names. One word is no folder."""
    found = {}
    for name in settings.keys() - {*less}:
        values = settings[name] if isinstance(settings[name], list) else [settings[name]]
        texts = (without_function(value) for value in values if isinstance(value, str))
        there = (t for t in texts if os.path.isfile(t) or (os.path.isdir(t) and Path(t).parts[1:]))
        if paths := [Path(text).resolve() for text in there]:
            found[name] = paths
    return found


def fingerprints(inputs: Mapping[str, list[Path]]) -> dict[str, str]:
    return {name: "+".join(map(fingerprint, inputs[name])) for name in sorted(inputs)}
