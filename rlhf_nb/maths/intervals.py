"""How sure a measured mean is."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch
from scipy.special import stdtrit
from torch import Tensor


def mean_interval(
    values: Tensor | Sequence[float], groups: Sequence[Hashable] | None = None
) -> tuple[float, float, float]:
    """The mean, and the low and high ends of its 95% Student-t interval.

    Values of one group, such as two replies to one prompt, are not independent, so the error is
    taken over groups. For a paired gain, pass `after - before`. One group gives NaN ends.
    """
    x = torch.as_tensor(values, dtype=torch.float64, device="cpu")
    mean = x.mean().item()
    residuals: dict[Hashable, float] = defaultdict(float)
    for group, value in zip(range(len(x)) if groups is None else groups, x.tolist(), strict=True):
        residuals[group] += value - mean
    n = len(residuals)
    if n < 2:
        return mean, float("nan"), float("nan")
    error = (n / (n - 1) * sum(r**2 for r in residuals.values())) ** 0.5 / len(x)
    half = float(stdtrit(n - 1, 0.975)) * error
    return mean, mean - half, mean + half
