"""Starting a run from inside a notebook."""

import ast
import gc
import json
import os
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from IPython import get_ipython

from rlhf_nb.errors import InputError
from rlhf_nb.runs.course import notebook_path
from rlhf_nb.runs.lessons import LESSONS
from rlhf_nb.runs.run import Run
from rlhf_nb.runs.settings import resolve

_IDLE_SECONDS = 2.0
_undo: list[Callable[[], None]] = []  # what the kernel's previous run left in place


def parameters(lesson: str) -> dict[str, Any]:
    """The variables set by the parameters cell, and by the cell that papermill puts after it.

    Papermill accepts any name. Reading the cells themselves is what lets a misspelt one be refused.
    """
    shell = get_ipython()
    if shell is None:
        raise InputError("Outside a notebook, use Run(lesson, parameters).")
    cells = [cell for cell in shell.user_ns["In"] if cell.startswith("# Parameters")]
    if not cells:
        raise InputError(f"Run the cell of {lesson} that begins `# Parameters` first.")
    # Papermill's cell has the bare heading. Earlier versions of the lesson's own cell do not count.
    own = [i for i, cell in enumerate(cells) if not cell.startswith("# Parameters\n")]
    names = set().union(*map(_defined, cells[own[-1] if own else 0 :]))
    return {name: shell.user_ns.get(name) for name in sorted(names)}


def settings(lesson: str) -> Any:
    """Check the parameters of a notebook that trains nothing, and so has no run."""
    return resolve(lesson, parameters(lesson))


def start(lesson: str) -> Run[Any]:
    """Check the notebook's parameters, and begin its run."""
    while _undo:
        _undo.pop()()
    gc.set_threshold(50_000)  # at the usual 700, collecting takes a third of the imports' time
    shell = get_ipython()
    InputError._render_traceback_ = lambda error: [f"InputError: {error}"]  # type: ignore[attr-defined]
    given = parameters(lesson)
    # A notebook that does not name the desk was written when there were only its messages.
    older = "desk" in LESSONS[lesson].settings.model_fields and "desk" not in given
    run: Run[Any] = Run(lesson, given | ({"desk": "messages"} if older else {}))
    timers: list[threading.Timer] = []

    def before_cell(*_: object) -> None:
        while timers:
            timers.pop().cancel()

    def after_cell(result: Any) -> None:
        if result and isinstance(result.error_in_exec, NameError):
            print(_cell_to_run(lesson, result.error_in_exec.name or ""))
        cell = (result and result.info.raw_cell) or ""
        if cell.startswith("# Parameters") and parameters(lesson) != given:
            print(f'To use these, run the notebook on from the cell with `start("{lesson}")`.')
        if "RLHF_NB_HEADLESS" not in os.environ:  # an idle kernel must not block other runs
            timers.append(threading.Timer(_IDLE_SECONDS, run.release))
            timers[-1].daemon = True
            timers[-1].start()

    for event, callback in (("pre_run_cell", before_cell), ("post_run_cell", after_cell)):
        shell.events.register(event, callback)
        _undo.append(partial(shell.events.unregister, event, callback))
    _undo.extend([run.release, before_cell])
    return run


def _cell_to_run(lesson: str, name: str) -> str:
    """Where the lesson defines a name that is missing, for a reader who skipped a cell."""
    heading = ""
    for cell in json.loads(notebook_path(lesson).read_text(encoding="utf-8"))["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] == "markdown":
            headings = [line.lstrip("# ") for line in source.splitlines() if line.startswith("#")]
            heading = headings[-1] if headings else heading
        elif name in _defined(source):
            first = source.splitlines()[0]
            return (
                f"`{name}` is not there yet. Run the cell that begins `{first}`, under “{heading}”."
            )
    return ""


def _defined(source: str) -> set[str]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:
        return set()
    names = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    names |= {n.asname or n.name for n in nodes if isinstance(n, ast.alias)}
    return names | {n.name for n in nodes if isinstance(n, ast.FunctionDef)}
