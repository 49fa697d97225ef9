"""From probabilities to scores, and from scores to preferences."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor


def yes_no_score(
    yes: Float[Tensor, " batch"], no: Float[Tensor, " batch"]
) -> Float[Tensor, " batch"]:
    """s = log((y + u/2) / (n + u/2)), where u = 1 - y - n went to other words (MiniHF).

    Splitting u evenly makes an evaluator that does not answer the question score near 0.
    """
    unsure = (1 - yes - no).clamp(min=1e-12)  # rounding can take y + n past 1
    return torch.log((yes + unsure / 2) / (no + unsure / 2))


def soft_minimum(
    scores: Float[Tensor, "batch principle"],
    weights: Float[Tensor, " principle"],
    *,
    tau: float = 1.0,
) -> Float[Tensor, " batch"]:
    """S = -τ log Σ_i w_i exp(-s_i / τ), with the weights scaled to sum to 1.

    S lies between the worst score and the weighted mean, so one failed principle cannot be
    bought back by excelling at another.
    """
    return -tau * torch.logsumexp((weights / weights.sum()).log() - scores / tau, dim=-1)


def should_flip(
    chosen: Float[Tensor, " batch"], rejected: Float[Tensor, " batch"], *, margin: float = 0.0
) -> Bool[Tensor, " batch"]:
    """True where the rejected reply outscores the chosen one by more than `margin`.

    A tie keeps its label, and so does a pair with a NaN score.
    """
    return rejected - chosen > margin


def best_and_worst(
    scores: Float[Tensor, "prompt sample"],
) -> tuple[Int[Tensor, " pair"], Int[Tensor, " pair"]]:
    """Each prompt's best and worst sample, as indices into `scores.flatten()`.

    The earliest of equal samples is taken. A prompt whose samples all tie gives no pair.
    """
    first = torch.arange(len(scores), device=scores.device) * scores.shape[1]
    differ = scores.amax(dim=1) > scores.amin(dim=1)
    return (first + scores.argmax(dim=1))[differ], (first + scores.argmin(dim=1))[differ]


def label_chance(
    gold_gap: Float[Tensor, " pair"], extra_words: Float[Tensor, " pair"], *, bias: float = 0.0
) -> Float[Tensor, " pair"]:
    """P(the first reply is chosen) = σ(its lead in gold + bias × its lead in words)."""
    return torch.sigmoid(gold_gap + bias * extra_words)
