"""Watching a live kernel's cells, so that a Stop or a mistyped setting costs its user nothing."""

import os
import threading
from collections.abc import Callable
from typing import Any

from rlhf_nb.errors import InputError
from rlhf_nb.runs import processes
from rlhf_nb.runs.cells import cell_to_run, defined, results_of
from rlhf_nb.runs.lessons import EXTRAS, LESSONS
from rlhf_nb.runs.run import Run

IDLE_SECONDS = 2.0


class Watcher:
    """From one `start` to the next. `run` stays None if that refuses its parameters."""

    def __init__(self, shell: Any, lesson: str, parameters: Callable[[], dict[str, Any]]) -> None:
        self.shell, self.lesson, self.parameters = shell, lesson, parameters
        self.run: Run[Any] | None = None
        self.refused = True
        self._given, self._results = repr_of(parameters()), results_of(lesson)
        # A lesson may reuse a setting's name, such as `optimiser`, for what it builds from it.
        self._reused = {k: v for k, v in parameters().items() if k in self._results}
        self._stopped: set[str] = set()  # cells that did not reach their end
        self._timer: threading.Timer | None = None
        self._headless = "RLHF_NB_HEADLESS" in os.environ
        self._events = {"pre_run_cell": self._before_cell, "post_run_cell": self._after_cell}
        for event, callback in self._events.items():
            shell.events.register(event, callback)
        shell.set_custom_exc((KeyboardInterrupt,), lambda _, *a, **k: self._on_stop(*a))

    def close(self) -> None:
        """Forget what the cells computed, so that none can show it under other parameters."""
        for event, callback in self._events.items():
            self.shell.events.unregister(event, callback)
        self._stop_timer()
        if self.run:
            self.run.release()
        for name in self._results - self.parameters().keys():
            self.shell.user_ns.pop(name, None)
        self.shell.user_ns.update(self._reused)

    def refuse_stale_parameters(self) -> None:
        if names := [name for name in self._edited() if name != "resume"]:
            raise InputError(f"This run started before {' and '.join(names)} was set. {self._how}")

    @property
    def _how(self) -> str:
        opener = "settings" if self.lesson in EXTRAS else "start"
        return (
            "To change a setting, type it in the parameters cell at the top, and run the notebook "
            f'on from there, through the cell with `{opener}("{self.lesson}")`.'
        )

    def _edited(self) -> list[str]:
        now = repr_of(self.parameters() | self._reused)
        return sorted(k for k in {*now, *self._given} if now.get(k) != self._given.get(k))

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _before_cell(self, info: Any) -> None:
        self._stop_timer()
        if self.run:
            self.run.repeating = info.raw_cell in self._stopped or "resume" in self._edited()

    def _after_cell(self, result: Any) -> None:
        if not result:
            return
        cell, error = result.info.raw_cell or "", result.error_in_exec
        if cell.startswith("# Parameters"):
            self._reused |= {k: self.shell.user_ns.get(k) for k in self._results & defined(cell)}
        (self._stopped.add if error else self._stopped.discard)(cell)
        if isinstance(error, NameError) and error.name in self._results and self.refused:
            print(f"The parameters were refused, so there is nothing to go on with. {self._how}")
        elif isinstance(error, NameError):
            print(cell_to_run(self.lesson, error.name or ""))
        elif isinstance(error, InputError) and self.run and processes.rank() == 0:
            self.run.give_back()
        typed = defined(cell) & {*LESSONS[self.lesson].settings.model_fields, "overrides"}
        built = {k for k in typed & self._results if not isinstance(self.shell.user_ns.get(k), str)}
        unlisted = typed - built - self.parameters().keys()
        if not error and (idle := sorted(unlisted | (typed & {*self._edited()}))):
            print(f"Not in effect yet: {', '.join(idle)}. {self._how}")
        if self.run and not self._headless:  # an idle kernel must not block other runs
            self._timer = threading.Timer(IDLE_SECONDS, self.run.release)
            self._timer.daemon = True
            self._timer.start()

    def _on_stop(self, kind: type, error: BaseException, *_: Any) -> list[str]:
        if self._headless:  # the launcher tells a stop from a failure by this output
            self.shell._showtraceback(kind, error, ["Stopped."])
        elif "resume" in LESSONS[self.lesson].settings.model_fields:
            print(
                "Stopped. Run this cell again to go on. After a restart of the kernel, set "
                "`resume = True` in the parameters cell, and run the notebook from the top."
            )
        else:
            print("Stopped.")
        return []


def repr_of(parameters: dict[str, Any]) -> dict[str, str]:
    """A snapshot, which a later change inside a dictionary leaves alone."""
    return {name: repr(value) for name, value in parameters.items() if value is not None}
