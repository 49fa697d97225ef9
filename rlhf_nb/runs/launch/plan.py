"""Several lessons from one command line: who gets which parameter, and how each one did."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rlhf_nb.errors import InputError, nearest
from rlhf_nb.runs.course import check_name
from rlhf_nb.runs.lessons import LESSONS
from rlhf_nb.runs.lessons.common import Settings
from rlhf_nb.runs.lessons.schema import Incomparable
from rlhf_nb.runs.settings import profile_defaults
from rlhf_nb.runs.storage.folder import finished


def distribute(lessons: Sequence[str], given: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Each lesson's parameters. `beta` reaches all that take it; `ppo.beta` one, and it wins."""
    for lesson in lessons:
        check_name(lesson)
    takes = {lesson: {*LESSONS[lesson].settings.model_fields, "overrides"} for lesson in lessons}
    plan: dict[str, dict[str, Any]] = {lesson: {} for lesson in lessons}
    for key in sorted(given, key=lambda key: "." in key):
        only, _, name = key.rpartition(".")
        if only and only not in plan:
            check_name(only)
            raise InputError(f"{key} is for {only}, which is not among the lessons to run.")
        offered = [only] if only else list(plan)
        takers = [lesson for lesson in offered if name in takes[lesson]]
        if not takers:
            guess = nearest(name, set().union(*(takes[lesson] for lesson in offered)))
            raise InputError(
                f"{name!r} is not a setting of {' or '.join(offered)}. Did you mean {guess!r}?"
            )
        for lesson in takers:
            plan[lesson][name] = given[key]
    return plan


def check_comparable(settings: Settings, planned: Mapping[str, Settings]) -> None:
    """Refuse lesson 06 if the ppo and vas runs that it would open are not of one story.

    `planned` holds the settings of those that are about to be run.
    """
    models = set()
    for lesson in LESSONS["compare"].needs:
        used = finished(settings.output_dir / lesson).get("settings", {})
        if lesson in planned:
            used = dict(planned[lesson])
        elif used.get("profile") != settings.profile:  # it would be run first, with its defaults
            used = profile_defaults(settings.profile, lesson)
        if own := [name for name in ("data", "reward") if used.get(name)]:
            raise Incomparable(
                f"compare needs the support desk, and {lesson} has your own {own[0]}. "
                "To compare such runs, open the workbench."
            )
        models.add(used.get("model"))
    if len(models) > 1:
        raise Incomparable("compare needs ppo and vas to start from the same model.")


def headline_table(folders: Mapping[str, Path]) -> str:
    """The headlines of the lessons that finished, as aligned text, and their warnings."""
    rows = [["lesson", "headline", "before", "after", "95% interval of gain", "n", "seconds"]]
    for lesson, folder in folders.items():
        if (metrics := finished(folder)) and (headline := metrics.get("headline")):
            low, high = headline["gain_ci95"]
            rows.append([
                lesson, headline["name"], _number(headline["before"]), _number(headline["after"]),
                f"[{_number(low)}, {_number(high)}]", str(headline["n"]),
                f"{metrics['seconds']:.0f}",
            ])  # fmt: skip
    warnings = [
        f"Warning from {lesson}: {text}"
        for lesson, folder in folders.items()
        for text in finished(folder).get("warnings", ())
    ]
    return "\n".join(aligned(rows) + warnings) if len(rows) > 1 else ""


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Rows of cells as lines, in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
