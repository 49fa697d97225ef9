"""A paired gain, with its interval."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from rlhf_nb.maths import mean_interval
from rlhf_nb.tasks.splits import Case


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
