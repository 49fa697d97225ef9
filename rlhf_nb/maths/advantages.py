"""Credit assignment: from one score for a reply to a number for each of its tokens."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor


def kl_shaped_rewards(
    scores: Float[Tensor, " batch"],
    logprobs: Float[Tensor, "batch time"],
    ref_logprobs: Float[Tensor, "batch time"],
    mask: Bool[Tensor, "batch time"],
    *,
    beta: float,
) -> Float[Tensor, "batch time"]:
    """r_t = -β (log π(a_t) - log π_ref(a_t)), plus the score on the last real token.

    Padding earns 0 (Ziegler et al., 2019).
    """
    rewards = (beta * (ref_logprobs - logprobs)).where(mask, 0.0)
    rewards[torch.arange(len(scores)), mask.sum(dim=1) - 1] += scores
    return rewards


def gae(
    rewards: Float[Tensor, "batch time"],
    values: Float[Tensor, "batch time"],
    mask: Bool[Tensor, "batch time"],
    *,
    gamma: float = 1.0,
    lam: float = 0.95,
) -> Float[Tensor, "batch time"]:
    """Generalised advantage estimation (Schulman et al., 2016).

        δ_t = r_t + γ V_{t+1} - V_t
        A_t = δ_t + γ λ A_{t+1}

    V_t is read before token t is drawn. Past a reply's end V and A are 0.
    """
    rewards, values = rewards.where(mask, 0.0), values.where(mask, 0.0)
    deltas = rewards + gamma * F.pad(values[:, 1:], (0, 1)) - values
    advantages = torch.zeros_like(deltas)
    later = torch.zeros_like(deltas[:, 0])
    for t in reversed(range(deltas.shape[1])):
        advantages[:, t] = later = deltas[:, t] + gamma * lam * later
    return advantages


def td_lambda_targets(
    scores: Float[Tensor, " batch"],
    values: Float[Tensor, "batch time"],
    mask: Bool[Tensor, "batch time"],
    *,
    gamma: float = 1.0,
    lam: float = 0.95,
) -> Float[Tensor, "batch time"]:
    """TD(λ) targets (Sutton, 1988) for replies whose only reward is a final score R.

        G_T = R
        G_t = γ ((1 - λ) V_{t+1} + λ G_{t+1})

    This equals A_t + V_t of `gae`. V_t is read before token t is drawn; padding gets 0.
    """
    last = mask.sum(dim=1) - 1
    targets = torch.zeros_like(values)
    ahead = torch.zeros_like(scores)
    for t in reversed(range(values.shape[1])):
        targets[:, t] = scores.where(last == t, gamma * ahead)
        ahead = (1 - lam) * values[:, t] + lam * targets[:, t]
    return targets.where(mask, 0.0)
