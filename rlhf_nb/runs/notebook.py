"""Starting a run from inside a notebook."""

import gc
import pkgutil
from collections.abc import Callable
from typing import Any, get_args

from IPython import get_ipython
from IPython.display import HTML, display

from rlhf_nb import notices
from rlhf_nb.errors import InputError
from rlhf_nb.runs import processes
from rlhf_nb.runs.cells import defined
from rlhf_nb.runs.desk_prose import HIDDEN, off_the_desk
from rlhf_nb.runs.kernel import Watcher
from rlhf_nb.runs.lessons import LESSONS
from rlhf_nb.runs.listing import changed_settings
from rlhf_nb.runs.run import Run
from rlhf_nb.runs.settings import chosen, resolve, stored

# It reads data and tokenizers, which `runs` knows nothing of, and takes seconds to import.
_LOOK_OVER = "rlhf_nb.recipes.inputs:look_over"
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
    names = set().union(*map(defined, cells[own[-1] if own else 0 :]))
    found = {name: shell.user_ns.get(name) for name in sorted(names)}
    # YAML's null arrives as None. For a name that the cell lists, it says that None is the default.
    fields = LESSONS[lesson].settings.model_fields
    for name in (names & fields.keys()) - (defined(cells[own[-1]]) if own else set()):
        if found[name] is None and type(None) in get_args(fields[name].annotation):
            found[name] = "null"
    return found


def settings(lesson: str) -> Any:
    """Check the parameters of a notebook that trains nothing, and so has no run."""
    watcher = _watch(lesson)
    found = resolve(lesson, parameters(lesson))
    processes.DEVICE.wanted, watcher.refused = found.device, False
    notices.clear()
    return found


def start(lesson: str) -> Run[Any]:
    """Check the notebook's parameters and its data, and only then begin its run."""
    watcher, given = _watch(lesson), parameters(lesson)
    gc.set_threshold(50_000)  # at the usual 700, collecting takes a third of the imports' time
    # A notebook that does not name the desk was written when there were only its messages.
    if "desk" in LESSONS[lesson].settings.model_fields and "desk" not in given:
        given["desk"] = "messages"
    asked, s = chosen(lesson, given), resolve(lesson, given)
    if asked.get("data") or asked.get("eval_data"):
        processes.DEVICE.wanted = s.device
        fitted = pkgutil.resolve_name(_LOOK_OVER)(s, asked.keys())
        given |= {} if stored(lesson, asked) else fitted
    run: Run[Any] = Run(lesson, given)
    watcher.run, watcher.refused = run, False
    run.before_training = watcher.refuse_stale_parameters
    used = run.settings.model_dump(mode="json")
    if changes := changed_settings(lesson, used):
        print(f"Not the {used['profile']} profile's defaults: {changes}")
    if off_the_desk(lesson, used):
        display(HTML(HIDDEN))
    return run


def _watch(lesson: str) -> Watcher:
    parameters(lesson)
    while _undo:
        _undo.pop()()
    InputError._render_traceback_ = lambda error: [f"InputError: {error}"]  # type: ignore[attr-defined]
    watcher = Watcher(get_ipython(), lesson, lambda: parameters(lesson))
    _undo.append(watcher.close)
    return watcher
