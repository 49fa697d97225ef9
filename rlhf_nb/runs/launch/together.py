"""Several runs at once. On `tiny` one lesson keeps only one core busy."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, TypeVar

from rlhf_nb.runs.launch.execute import Stop, deferred_signals, launch
from rlhf_nb.runs.lessons import LESSONS
from rlhf_nb.runs.lessons.common import Generating, Settings

T = TypeVar("T")
_AT_ONCE = 2


def side_by_side(
    work: Callable[[str, Stop], T], needs: Mapping[str, set[str]], at_once: int
) -> Iterator[tuple[str, T]]:
    """Each job's name and result, as it finishes. A job waits for those that it needs.

    After a failure or a signal, no other is started.
    """
    waiting, done, running = dict(needs), set[str](), dict[Future[T], str]()
    with deferred_signals() as stop, ThreadPoolExecutor(at_once) as pool:
        while running or (waiting and not stop.signal):
            ready = [name for name in waiting if waiting[name] <= done and not stop.signal]
            for name in ready[: at_once - len(running)]:
                del waiting[name]
                running[pool.submit(work, name, stop)] = name
            # Short waits, because Windows delivers Ctrl-C only between them.
            for job in wait(running, timeout=0.2, return_when=FIRST_COMPLETED).done:
                done.add(name := running.pop(job))
                yield name, job.result()


def together(
    plan: Mapping[str, Mapping[str, Any]], settings: Mapping[str, Settings]
) -> Iterator[tuple[str, Path]]:
    """The whole course, two lessons at a time. Those in a chain of needs start first."""
    needs = {lesson: plan.keys() & LESSONS[lesson].needs for lesson in plan}
    chained = set().union(*needs.values(), (lesson for lesson in plan if needs[lesson]))
    for lesson, s in settings.items():
        if lesson in plan and isinstance(s, Generating) and (s.reward or s.judge):
            needs[lesson].add("evaluator")  # which would answer a rubric

    def work(lesson: str, stop: Stop) -> Path:
        print(f"Running {lesson}.\n", end="", flush=True)  # one write: threads share stdout
        return launch(lesson, plan[lesson], stop, None, neighbours=_AT_ONCE)

    order = sorted(plan, key=lambda lesson: lesson not in chained)
    return side_by_side(work, {lesson: needs[lesson] for lesson in order}, _AT_ONCE)
