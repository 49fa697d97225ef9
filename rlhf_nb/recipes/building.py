"""From settings to the objects that every lesson builds."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from rlhf_nb.maths import mean_interval
from rlhf_nb.models.loading import Loading
from rlhf_nb.records import Row
from rlhf_nb.runs import processes

T = TypeVar("T")


def from_settings(kind: type[T], settings: Any, **given: Any) -> T:
    """A dataclass, filled with the settings that have the names of its fields."""
    names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{k: v for k, v in settings if k in names} | given)


def loading(settings: Any, **given: Any) -> Loading:
    return from_settings(Loading, settings, **given)


def steps_for(settings: Any, rows: int) -> int:
    """`steps` if it is set, else enough batches for `passes` over this many rows."""
    return int(
        settings.steps
        or math.ceil(settings.passes * rows / settings.batch_size / processes.count())
    )


class Case(NamedTuple):
    """One of the desk's cases. Those of one situation are alike, so they are not independent."""

    situation: str
    prompt: str


def case_of(row: Row) -> Hashable:
    """Two replies to one prompt are one case, as are two rewrites of one text."""
    if {"situation", "fact", "news"} <= row.keys():
        return Case(row["situation"], row["prompt"])
    return str(row.get("original_text", row["prompt"]))


def interval(values: Tensor, cases: Sequence[Hashable]) -> tuple[float, float, float]:
    """`mean_interval` over the cases or, on the desk, over their situations."""
    return mean_interval(values, [c.situation if isinstance(c, Case) else c for c in cases])


def headline(
    name: str, before: Tensor, after: Tensor, groups: Sequence[Hashable]
) -> dict[str, Any]:
    """The paired gain, with its interval taken over `groups`: the held-out cases."""
    before, after = before.double().cpu(), after.double().cpu()
    _, low, high = interval(after - before, groups)
    return {
        "name": name,
        "before": before.mean().item(),
        "after": after.mean().item(),
        "gain_ci95": [low, high],
        "n": len(before),
        "cases": len(set(groups)),
    }
