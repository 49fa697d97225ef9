"""How sure a measured mean is."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch
from scipy.special import stdtrit
from torch import Tensor

Values = Tensor | Sequence[float]
Groups = Sequence[Hashable] | None


def mean_interval(values: Values, groups: Groups = None) -> tuple[float, float, float]:
    """The mean, and the low and high ends of its 95% Student-t interval.

    Values of one group, such as two replies to one prompt, are not independent, so the error is
    taken over groups. For a paired gain, pass `after - before`. One group gives NaN ends.
    """
    mean, error, t = _spread(values, groups)
    return mean, mean - t * error, mean + t * error


def share_interval(values: Values, groups: Groups = None) -> tuple[float, float, float]:
    """The same for values from 0 to 1. It stays in that range, and has a width even at its ends.

    This is Wilson's interval, for as many independent trials as would give the same error.
    However alike the values are, a few unseen ones may be 0 or 1, and it leaves room for those.
    """
    share, error, t = _spread(values, groups)
    trials = share * (1 - share) / error**2 if error > 1e-9 else len(values)
    pull = t**2 / trials  # towards one half
    half = (pull * share * (1 - share) + pull**2 / 4) ** 0.5
    low, high = ((share + pull / 2 + side * half) / (1 + pull) for side in (-1, 1))
    unseen = t**2 / (len(values) + t**2)
    low, high = min(low, share * (1 - unseen)), max(high, share + (1 - share) * unseen)
    return share, max(low, 0.0), min(high, 1.0)


def _spread(values: Values, groups: Groups) -> tuple[float, float, float]:
    """The mean, its standard error over the groups, and how many errors make 95%."""
    x = torch.as_tensor(values, dtype=torch.float64, device="cpu")
    mean = x.mean().item()
    residuals: dict[Hashable, float] = defaultdict(float)
    for group, value in zip(range(len(x)) if groups is None else groups, x.tolist(), strict=True):
        residuals[group] += value - mean
    n = len(residuals)
    if n < 2:
        return mean, float("nan"), float("nan")
    error = (n / (n - 1) * sum(r**2 for r in residuals.values())) ** 0.5 / len(x)
    return mean, error, float(stdtrit(n - 1, 0.975))
