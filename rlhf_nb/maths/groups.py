"""What several replies to one prompt say about each other. Each row is one prompt's group."""

import math

import torch
from jaxtyping import Float
from torch import Tensor


def reinforce_advantages(scores: Float[Tensor, "prompt sample"]) -> Float[Tensor, "prompt sample"]:
    """A = R: no baseline (Williams, 1992)."""
    return scores


def rloo_advantages(scores: Float[Tensor, "prompt sample"]) -> Float[Tensor, "prompt sample"]:
    """A = R - the mean of the group's other replies (Kool et al., 2019)."""
    others = (scores.sum(dim=1, keepdim=True) - scores) / (scores.shape[1] - 1)
    return scores - others


def group_advantages(
    scores: Float[Tensor, "prompt sample"], *, divide: bool = True
) -> Float[Tensor, "prompt sample"]:
    """A = (R - the group's mean) / (its sample standard deviation + 1e-4) (Shao et al., 2024)."""
    centred = scores - scores.mean(dim=1, keepdim=True)
    return centred / (scores.std(dim=1, keepdim=True) + 1e-4) if divide else centred


def best_of_n_weights(size: int, n: int) -> Float[Tensor, " rank"]:
    """The chance that each of `size` replies, from the worst up, is the best of n taken at random.

    The reply with i below it wins if the other n - 1 all come from those: C(i, n - 1) / C(size, n).
    """
    return torch.tensor([math.comb(i, n - 1) / math.comb(size, n) for i in range(size)])


def pass_at_k(scores: Float[Tensor, "prompt sample"], k: int) -> Float[Tensor, " prompt"]:
    """The expected best of k scores. If they are 0 or 1, the chance that any of k is right.

    NaN is no score: it is never the best, and k replies that all have none do not count.
    """
    weights = best_of_n_weights(scores.shape[1], k).to(scores.device)
    ranked = scores.nan_to_num(-torch.inf).sort(dim=1).values
    gaps = (ranked[:, -1:] - ranked).nan_to_num(posinf=0.0)  # so that a sure 1 is exactly 1
    best = ranked[:, -1] - gaps @ weights / (1 - ranked.isinf().float() @ weights)
    return best.masked_fill(scores.isnan().all(dim=1), torch.nan)


def doublings(most: int) -> list[int]:
    """1, 2, 4 and so on, up to `most`."""
    return sorted({most, *(2**i for i in range(most.bit_length()))})
