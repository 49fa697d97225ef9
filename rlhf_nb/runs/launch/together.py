"""The whole course, two lessons at a time. On `tiny` one lesson keeps only one core busy."""

from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from rlhf_nb.runs.launch.execute import deferred_signals, launch

_AT_ONCE = 2
# What each lesson reads. Those that others wait for are listed, and so started, first.
_NEEDS: dict[str, set[str]] = {
    "relabel": set(),
    "ppo": {"relabel"},
    "vas": {"relabel"},
    "compare": {"ppo", "vas"},
    "evaluator": set(),
    "oaif": set(),
    "foundations": set(),
}


def together(
    plan: Mapping[str, Mapping[str, Any]], settings: Mapping[str, Any]
) -> Iterator[tuple[str, Path]]:
    """Each lesson with its folder, as it finishes. After a failure, no other is started."""
    waiting = {lesson: needs & plan.keys() for lesson, needs in _NEEDS.items() if lesson in plan}
    for lesson in waiting.keys() - {"evaluator"}:
        if any(getattr(settings[lesson], name, None) for name in ("reward", "judge")):
            waiting[lesson].add("evaluator")  # which would answer a rubric
    running: dict[Future[Path], str] = {}
    done: set[str] = set()
    with deferred_signals() as stop, ThreadPoolExecutor(_AT_ONCE) as pool:
        while running or (waiting and not stop.signal):
            ready = [name for name, needs in waiting.items() if needs <= done and not stop.signal]
            for lesson in ready[: _AT_ONCE - len(running)]:
                print(f"Running {lesson}.", flush=True)
                del waiting[lesson]
                job = pool.submit(launch, lesson, plan[lesson], stop, None, neighbours=_AT_ONCE)
                running[job] = lesson
            # Short waits, because Windows delivers Ctrl-C only between them.
            for job in wait(running, timeout=0.2, return_when=FIRST_COMPLETED).done:
                done.add(lesson := running.pop(job))
                yield lesson, job.result()
