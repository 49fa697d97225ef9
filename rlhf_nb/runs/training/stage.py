"""One stretch of training: its batches, progress bar, history and checkpoints.

Data order and random numbers are functions of the seed and the step. So neither has to be saved,
and a resumed stage goes on exactly as an unbroken one would.
"""

import hashlib
import random
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, islice
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import torch
from tqdm import tqdm

from rlhf_nb.errors import InputError
from rlhf_nb.files import read_json, write_json
from rlhf_nb.runs import processes
from rlhf_nb.runs.lessons import LESSONS
from rlhf_nb.runs.lessons.common import Evaluating, Resumable, Training
from rlhf_nb.runs.storage.checkpoints import load_weights, newest_usable, save_checkpoint
from rlhf_nb.runs.storage.keeper import Keeper
from rlhf_nb.runs.training.health import NOW, check_training
from rlhf_nb.runs.training.optimiser import Optimiser

T = TypeVar("T")
U = TypeVar("U")
Stats = dict[str, Any]  # numbers by name, and optionally `details`: samples to look at


def seed_from(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4], "big")


def progress_bar(items: Iterable[T] | None, name: str, **options: Any) -> Any:
    """A text bar, which reads the same in JupyterLab, a terminal and a saved notebook."""
    silent = processes.rank() > 0
    return tqdm(items, name, file=sys.stdout, ncols=100, mininterval=1, disable=silent, **options)


def in_batches(
    work: Callable[[Sequence[T]], Iterable[U]], items: Sequence[T], size: int, name: str
) -> list[U]:
    """`work` on `size` items at a time, under a bar. Processes share the batches; order is kept."""

    def share(starts: Sequence[int]) -> list[U]:
        bar = progress_bar(starts, name, leave=False)
        return [result for i in bar for result in work(items[i : i + size])]

    return processes.shared(share, range(0, len(items), size))


class Stage:
    """Made by `Run.stage`. `state` holds whatever else must survive an interruption."""

    def __init__(
        self,
        run: Keeper[Resumable],
        name: str,
        optimiser: Optimiser,
        steps: int,
        steps_per_batch: int,
        state: dict[str, Any],
    ) -> None:
        self.run, self.name, self.optimiser, self.steps = run, name, optimiser, steps
        self.history: list[Stats] = []
        self.details: list[Stats] = []
        self.evaluations: list[Stats] = []
        self.seconds = 0.0
        self._per_batch, self._state = steps_per_batch, {"optimiser": optimiser, **state}
        self._stop = False
        self._main = name == LESSONS[run.lesson].main
        if saved := run.write(lambda: newest_usable(self.folder, steps)):
            self._restore(saved)

    @property
    def folder(self) -> Path:
        return self.run.folder / "checkpoints" / self.name

    @property
    def step(self) -> int:
        return len(self.history)

    def batches(
        self, rows: Sequence[T] | Iterator[T], size: int, *, together: int = 1
    ) -> Iterator[list[T]]:
        """This process's `size` rows for each remaining step.

        A list is reshuffled on each pass, in runs of `together` neighbours.
        """
        first, whole = self.step // self._per_batch, size * processes.count()
        stream = self._passes(rows, together) if isinstance(rows, Sequence) else rows
        stream = islice(stream, first * whole, None)
        for number in range(first, self.steps // self._per_batch):
            batch = list(islice(stream, whole))
            NOW.begin(self.step, self.steps)
            torch.manual_seed(
                seed_from(self.run.settings.seed, self.name, number, processes.rank())
            )
            yield batch[processes.rank() :: processes.count()]

    def _passes(self, rows: Sequence[T], together: int) -> Iterator[T]:
        if not rows:
            raise InputError(f"There are no rows left to train {self.name} on.")
        starts = range(0, len(rows), together)
        for number in count():
            shuffler = random.Random(seed_from(self.run.settings.seed, self.name, number))
            for start in shuffler.sample(starts, len(starts)):
                yield from (rows[i] for i in range(start, min(start + together, len(rows))))

    def track(
        self,
        loop: Iterable[Stats],
        *,
        evaluate: Callable[[], Stats] | None = None,
        watch: Callable[["Stage"], None] | None = None,
    ) -> "Stage":
        """Run a training loop to its end, logging each step, evaluating and saving.

        `evaluate` returns at least `reward`. It runs first, last and every `eval_every` steps.
        """
        s = self.run.settings
        every = s.eval_every if isinstance(s, Evaluating) else None
        interval = s.save_every
        if not (self._main or self.name in LESSONS[self.run.lesson].paths):
            interval = max(interval, self.steps // 20)  # a stage on the way may be far longer
        if evaluate and every and not self.evaluations:
            self._evaluate(evaluate)
        bar = progress_bar(None, self.name, total=self.steps, initial=self.step)
        with processes.handling_signals(self._ask_to_stop), bar:
            clock = time.perf_counter()
            for stats in loop:
                self._add(stats, time.perf_counter() - clock)
                shown = {k: self.history[-1][k] for k in ("loss", "reward", "kl") if k in stats}
                bar.set_postfix(shown, refresh=False)
                bar.update()
                last = self.step == self.steps
                if self._main and (self.step == 3 or last):
                    check_training(s, self.history)
                if evaluate and every and (last or self.step % every == 0):
                    self._evaluate(evaluate)
                if self.step % self._per_batch == 0:
                    stop = any(processes.gather(self._stop))
                    if stop or last or self.step % interval < self._per_batch:
                        self._save()
                    if stop:
                        print(f"\nSaved step {self.step}.")
                        raise KeyboardInterrupt
                if watch:
                    watch(self)
                clock = time.perf_counter()
        if self._stop:  # it came after the last save
            raise KeyboardInterrupt
        self._close()
        if watch:
            watch(self)
        return self

    def _close(self) -> None:
        """Write `training/<stage>.json`, the record that the training view reads."""
        digest = hashlib.sha256()
        for weight in self.optimiser.weights.values():
            digest.update(weight.detach().float().cpu().numpy().tobytes())
        if len(set(processes.gather(digest.hexdigest()))) > 1:
            raise RuntimeError(f"The processes ended {self.name} with different weights.")
        record = self.progress() | {"weights_sha256": digest.hexdigest()}
        self.run.write(
            lambda: write_json(self.run.folder / "training" / f"{self.name}.json", record)
        )
        self.optimiser.adam.state.clear()  # twice the weights' size, and safe in the checkpoint

    def _add(self, stats: Stats, seconds: float) -> None:
        logged = {name: fmean(values) for name, values in NOW.numbers.items()}
        numbers = processes.gather({k: v for k, v in stats.items() if k != "details"} | logged)
        step = self.step + 1
        means = {k: fmean(n[k] for n in numbers if k in n) for k in numbers[0]}
        self.history.append({"step": step} | means)
        if "details" in stats:
            extra = {"logged": dict(NOW.columns)} if NOW.columns else {}
            self.details.append({"step": step, **stats["details"], **extra})
        self.seconds += seconds
        self.run.log(self.name, self.history[-1] | {"seconds": seconds})

    def _evaluate(self, evaluate: Callable[[], Stats]) -> None:
        # The first process's result counts for all, in case a reward is noisy.
        result = processes.gather({"step": self.step, **evaluate()})[0]
        shown = [f"  {s['reward']:.3f} {s['reply']!r}" for s in result.get("samples", ())]
        tqdm.write("\n".join([f"Step {self.step}: reward {result['reward']:.3f}", *shown]))
        if all(result["reward"] > earlier["reward"] for earlier in self.evaluations):
            self.run.save(self.optimiser.model, f"checkpoints/{self.name}/best")
        self.evaluations.append(result)
        self.run.log(f"{self.name}_evaluation", result)

    def _save(self) -> None:
        model: Any = self.optimiser.model
        s, lesson = self.run.settings, LESSONS[self.run.lesson]
        pushes = isinstance(s, Training) and s.push_to and s.push_checkpoints
        push = pushes and self.name == lesson.stage
        publish = model.save if push or (isinstance(s, Training) and s.plain_checkpoints) else None
        keep_all = self._main or self.name in lesson.paths
        state = {name: part.state_dict() for name, part in self._state.items()}
        parts = self.optimiser.weights, state, self.progress()
        self.run.write(lambda: save_checkpoint(self.folder, self.step, *parts, publish, keep_all))
        if push:
            self.run.push(f"checkpoints/{self.name}/step-{self.step}")

    def progress(self) -> dict[str, Any]:
        kept = ("history", "details", "evaluations", "seconds")
        return {"format": 1} | {name: getattr(self, name) for name in kept}

    def _restore(self, checkpoint: Path) -> None:
        progress = read_json(checkpoint / "progress.json")
        load_weights(self.optimiser.model, checkpoint)
        if len(progress["history"]) < self.steps:
            for name, state in torch.load(
                checkpoint / "state.pt", "cpu", weights_only=True
            ).items():
                self._state[name].load_state_dict(state)
        self.history, self.details = progress["history"], progress["details"]
        self.evaluations, self.seconds = progress["evaluations"], progress["seconds"]
        print(f"Resuming {self.name} after step {self.step}.")

    def _ask_to_stop(self, *_: object) -> None:
        """Let a first interrupt finish the step and save it. A second one stops at once."""
        if self._stop:
            raise KeyboardInterrupt
        self._stop = True
