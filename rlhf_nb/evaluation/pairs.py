"""What held-out pairs say of a reward: whether it beats chance and length, and when it is sure."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf_nb.maths import mean_interval
from rlhf_nb.records import Row


def length_gaps(pairs: Sequence[Row]) -> Tensor:
    """By how many characters each chosen reply is the longer."""
    return torch.tensor(
        [len(row["chosen"].strip()) - len(row["rejected"].strip()) for row in pairs]
    )


def wins(margins: Tensor) -> Tensor:
    return (margins.sign() + 1) / 2


def doubt_of(right: Tensor, longer: Tensor, prompts: Sequence[str]) -> str:
    """Why a reward with these results on held-out pairs is not to be trusted; or nothing."""
    accuracy, low, _ = mean_interval(right, prompts)
    # A few pairs that are all right give an interval of no width, so ask a coin's spread too.
    lead = right.sum() - len(right) / 2 - 0.5
    if not (low > 0.5 and lead > 1.96 * math.sqrt(len(right)) / 2):
        rival = "chance"
    elif not mean_interval(right - longer, prompts)[1] > 0:
        rival = "choosing the longer reply"
    else:
        return ""
    return (
        f"This reward may be no better than {rival}, by {len(right)} held-out pairs: it "
        f"agrees with {accuracy:.0%} of their labels, and the longer reply with "
        f"{longer.mean():.0%}. Use more pairs, or a larger model."
    )


def confident_margin(gaps: Tensor, odds: float = 4.0) -> float:
    """The gap in score past which held-out labels side with the reward by these odds.

    `gaps` is each pair's chosen score minus its rejected one. We fit P(label) = σ(slope × gap), and
    take the lowest slope in its 95% likelihood interval. If that is 0, no gap is enough.
    """
    gaps = gaps[gaps.isfinite()].double()
    slopes = torch.linspace(0, 8, 801).double().expm1() / gaps.abs().mean().clamp(min=1e-9)
    fits = F.logsigmoid(slopes[:, None] * gaps).sum(dim=1)
    lowest = slopes[fits >= fits.max() - 1.92][0].item() if len(gaps) else 0.0
    return math.log(odds) / lowest if lowest else math.inf
