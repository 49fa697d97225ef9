"""One stretch of training: its batches, progress bar, history and checkpoints.

Data order and random numbers are functions of the seed and the step. So neither has to be saved,
and a resumed stage goes on exactly as an unbroken one would.
"""

import copy
import hashlib
import random
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count, islice
from math import ceil, isnan
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from tqdm import tqdm

from rlhf_nb import notices
from rlhf_nb.errors import InputError
from rlhf_nb.files import atomic, read_json, remove, write_json
from rlhf_nb.training import processes
from rlhf_nb.training.checkpoints import checkpoints, load_weights, newest_usable, save_checkpoint
from rlhf_nb.training.health import NOW, check_training
from rlhf_nb.training.optimiser import Optimiser

if TYPE_CHECKING:
    from rlhf_nb.training.run import Run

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


def _prompt_of(row: Any) -> str | None:
    return row.get("prompt") if isinstance(row, Mapping) else getattr(row, "prompt", None)


@dataclass(repr=False, eq=False)
class Stage:
    """Made by `Run.stage`, which explains the fields."""

    run: "Run"
    name: str
    optimiser: Optimiser
    steps: int
    per_batch: int
    eval_every: int | None
    minutes: float | None
    main: bool
    state: dict[str, Any]

    def __post_init__(self) -> None:
        self.history: list[Stats] = []
        self.details: list[Stats] = []
        self.evaluations: list[Stats] = []
        self._streamed: set[str | None] = set()
        self.seconds, self._stop, self._batch_share = 0.0, False, 0.0
        self.state = {"optimiser": self.optimiser, **self.state}
        if saved := self.run.write(lambda: newest_usable(self.folder, self.steps)):
            self._restore(saved)
        self.steps = self.step if self._out_of_time() else self.steps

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
        first, whole = self.step // self.per_batch, size * processes.count()
        stream = self._passes(rows, together) if isinstance(rows, Sequence) else self._noting(rows)
        if isinstance(rows, Sequence) and rows:
            self._batch_share = whole / len(rows)
            self.run.trains_on(filter(None, map(_prompt_of, rows)))
        stream = islice(stream, first * whole, None)
        for number in range(first, self.steps // self.per_batch):
            batch = list(islice(stream, whole))
            NOW.begin(self.step, self.steps)
            torch.manual_seed(seed_from(self.run.seed, self.name, number, processes.rank()))
            yield batch[processes.rank() :: processes.count()]

    def _noting(self, rows: Iterator[T]) -> Iterator[T]:
        """A stream's prompts are known only as they pass."""
        for row in rows:
            self._streamed.add(_prompt_of(row))
            yield row

    def _passes(self, rows: Sequence[T], together: int) -> Iterator[T]:
        if not rows:
            raise InputError(f"There are no rows left to train {self.name} on.")
        starts = range(0, len(rows), together)
        for number in count():
            shuffler = random.Random(seed_from(self.run.seed, self.name, number))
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
        every, interval = self.eval_every if evaluate else None, self.run.save_every
        if not self.main:
            interval = max(interval, self.steps // 20)  # a stage on the way may be far longer
        if evaluate and every:  # the first, or one that failed after its step was saved
            due = self.step == self.steps or self.step % every == 0
            if not self.evaluations or (due and self.evaluations[-1]["step"] < self.step):
                self._evaluate(evaluate)
        bar = progress_bar(None, self.name, total=self.steps, initial=self.step)
        with processes.handling_signals(self._ask_to_stop), self._saving_on_failure() as whole, bar:
            clock, first = time.perf_counter(), self.step + self.per_batch
            for stats in loop:
                self._add(stats, time.perf_counter() - clock)
                shown = {k: self.history[-1][k] for k in ("loss", "reward", "kl") if k in stats}
                bar.set_postfix(shown, refresh=False)
                bar.update()
                between_batches = self.step % self.per_batch == 0
                if self.minutes and self.step == first:
                    self._forecast()
                if between_batches and self._out_of_time():
                    self._cut_short()
                last = self.step == self.steps
                if self.main and (self.step == 3 or last):
                    check_training(self.history)
                if between_batches:
                    whole()
                if evaluate and every and (last or self.step % every == 0):
                    self._evaluate(evaluate)
                if between_batches:
                    stop = any(processes.gather(self._stop))
                    if stop or last or self.step % interval < self.per_batch:
                        self._save()
                    if stop:
                        print(f"\nSaved step {self.step}.")
                        raise KeyboardInterrupt
                if watch:
                    watch(self)
                if last:
                    break
                clock = time.perf_counter()
        if self._stop:  # it came after the last save
            raise KeyboardInterrupt
        self._close()
        if watch:
            watch(self)
        return self

    def _out_of_time(self) -> bool:
        return bool(self.minutes and max(processes.gather(self.seconds)) >= 60 * self.minutes)

    def _reach(self, steps: int) -> str:
        share = steps / self.per_batch * self._batch_share
        return f"{steps} of {self.steps} steps" + f", or {share:.0%} of its rows" * (0 < share < 1)

    def _forecast(self) -> None:
        each, limit = self.seconds / self.step, 60 * (self.minutes or 0)
        text = f"At {each:.1f} s a step, all would take about {each * self.steps / 60:.0f} minutes."
        if each * self.steps > limit:
            text += (
                f" Its budget of {self.minutes:g} allows about {self._reach(ceil(limit / each))}."
            )
        tqdm.write(text)

    def _cut_short(self) -> None:
        if self.step < self.steps:
            notices.note(
                f"\n{self.name} has used its {self.minutes:g} minutes, "
                f"on {self._reach(self.step)}. To go on, raise minutes and resume."
            )
            self.steps = self.step

    @contextmanager
    def _saving_on_failure(self) -> Iterator[Callable[[], None]]:
        """Gives a function to call after each whole step. If the block fails, the last is saved.

        The weights change only at an update. Where a step takes several, it can fail between two
        of them, so each whole step is then kept on disk until the next.
        """
        spare, adam = self.folder / ".spare", self.optimiser
        step, updates, kept = self.step, adam.updates, None

        def whole() -> None:
            nonlocal step, updates, kept
            several, step, updates = adam.updates > updates + 1, self.step, adam.updates
            small = {name: part for name, part in self.state.items() if part is not adam}
            kept = copy.deepcopy(self._states(small)), self.progress()
            if several and step < self.steps and processes.rank() == 0:
                remove(spare)
                save_checkpoint(spare, step, adam.weights, self._states(self.state), kept[1], None)

        try:
            yield whole
        except BaseException:
            # The other processes may be gone, and a failure to save must not hide the first one.
            if kept and processes.rank() == 0 and step not in checkpoints(self.folder):
                with suppress(InputError, OSError):
                    if adam.updates == updates:
                        state = kept[0] | {"optimiser": adam.state_dict()}
                        progress = kept[1] | {"evaluations": self.evaluations}
                        save_checkpoint(self.folder, step, adam.weights, state, progress, None)
                    else:
                        (spare / f"step-{step}").rename(self.folder / f"step-{step}")
                    print(f"\nSaved step {step}.")
            raise
        finally:
            if processes.rank() == 0:
                remove(spare)

    @staticmethod
    def _states(parts: Mapping[str, Any]) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in parts.items()}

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
        self.run.tracker.log(self.name, self.history[-1] | {"seconds": seconds})

    def _evaluate(self, evaluate: Callable[[], Stats]) -> None:
        # The first process's result counts for all, in case a reward is noisy.
        result = processes.gather({"step": self.step, **evaluate()})[0]
        shown = [f"  {s['reward']:.3f} {s['reply']!r}" for s in result.get("samples", ())]
        tqdm.write("\n".join([f"Step {self.step}: reward {result['reward']:.3f}", *shown]))
        if not (
            isnan(now := result["reward"]) or any(e["reward"] >= now for e in self.evaluations)
        ):
            self.run.write(self._save_best)
        self.evaluations.append(result)
        self.run.tracker.log(f"{self.name}_evaluation", result)

    def _save_best(self) -> None:
        with atomic(self.folder / "best") as draft:
            cast(Any, self.optimiser.model).save(draft)

    def _save(self) -> None:
        run = self.run
        push = run.push_to and run.push_checkpoints and self.main
        publish = cast(Any, self.optimiser.model).save if push or run.plain_checkpoints else None
        parts = self.optimiser.weights, self._states(self.state), self.progress()
        run.trains_on(filter(None, self._streamed))
        self._streamed.clear()
        run.write(lambda: save_checkpoint(self.folder, self.step, *parts, publish, self.main))
        if push:
            run.push(f"checkpoints/{self.name}/step-{self.step}")

    def progress(self) -> dict[str, Any]:
        """Its record so far, with what the rewards have counted."""
        kept = {name: [*getattr(self, name)] for name in ("history", "details", "evaluations")}
        counts = {name: dict(counted) for name, counted in notices.rewards.items()}
        return {"format": 1, **kept, "seconds": self.seconds, "rewards": counts}

    def _restore(self, checkpoint: Path) -> None:
        progress = read_json(checkpoint / "progress.json")
        load_weights(self.optimiser.model, checkpoint)
        if len(progress["history"]) < self.steps:
            for name, state in torch.load(
                checkpoint / "state.pt", "cpu", weights_only=True
            ).items():
                self.state[name].load_state_dict(state)
        self.history, self.details = progress["history"], progress["details"]
        self.evaluations, self.seconds = progress["evaluations"], progress["seconds"]
        notices.rewards.update(progress.get("rewards", {}))
        print(f"Resuming {self.name} after step {self.step}.")

    def _ask_to_stop(self, *_: object) -> None:
        """Let a first interrupt finish the step and save it. A second one stops at once."""
        if self._stop:
            raise KeyboardInterrupt
        self._stop = True
