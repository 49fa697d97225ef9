"""The losses of the five methods. Each returns one number, to be minimised."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from rlhf_nb.errors import InputError
from rlhf_nb.maths.masking import masked_mean


def sft_loss(logprobs: Float[Tensor, "batch time"], mask: Bool[Tensor, "batch time"]) -> Tensor:
    """Supervised fine-tuning: -log π(a_t | s_t), averaged over the batch's real tokens."""
    return -masked_mean(logprobs, mask)


def bradley_terry_loss(
    chosen: Float[Tensor, " batch"], rejected: Float[Tensor, " batch"]
) -> Tensor:
    """-log σ(r_chosen - r_rejected), averaged over pairs (Bradley and Terry, 1952)."""
    return -F.logsigmoid(chosen - rejected).mean()


def clipped_policy_loss(
    logprobs: Float[Tensor, "batch time"],
    old_logprobs: Float[Tensor, "batch time"],
    advantages: Float[Tensor, "batch time"],
    mask: Bool[Tensor, "batch time"],
    *,
    clip: float = 0.2,
) -> Tensor:
    """PPO's loss (Schulman et al., 2017), averaged over real tokens.

    ρ = π / π_old
    loss = max(-A ρ, -A clip(ρ, 1 - ε, 1 + ε))
    """
    ratio = (logprobs - old_logprobs).where(mask, 0.0).exp()
    losses = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + clip))
    return losses.where(mask, 0.0).sum() / mask.sum()


def value_loss(
    values: Float[Tensor, "batch time"],
    targets: Float[Tensor, "batch time"],
    mask: Bool[Tensor, "batch time"],
) -> Tensor:
    """½ (V_t - G_t)², averaged over real tokens."""
    return 0.5 * masked_mean((values - targets) ** 2, mask)


def clipped_value_loss(
    values: Float[Tensor, "batch time"],
    old_values: Float[Tensor, "batch time"],
    returns: Float[Tensor, "batch time"],
    mask: Bool[Tensor, "batch time"],
    *,
    clip: float = 0.2,
) -> Tensor:
    """½ max((V - G)², (clip(V, V_old - ε, V_old + ε) - G)²), averaged over real tokens."""
    clipped = values.clamp(old_values - clip, old_values + clip)
    return 0.5 * masked_mean(torch.maximum((values - returns) ** 2, (clipped - returns) ** 2), mask)


def dpo_loss(
    chosen: Float[Tensor, " batch"],
    rejected: Float[Tensor, " batch"],
    ref_chosen: Float[Tensor, " batch"],
    ref_rejected: Float[Tensor, " batch"],
    *,
    beta: float = 0.1,
) -> Tensor:
    """Direct preference optimisation (Rafailov et al., 2023), averaged over pairs.

        h = log π(reply) - log π_ref(reply)
        loss = -log σ(β (h_chosen - h_rejected))

    The four arguments are log-probabilities of whole replies.
    """
    margin = (chosen - ref_chosen) - (rejected - ref_rejected)
    return -F.logsigmoid(beta * margin).mean()


def dpo_variant_loss(
    chosen: Float[Tensor, " batch"],
    rejected: Float[Tensor, " batch"],
    ref_chosen: Float[Tensor, " batch"],
    ref_rejected: Float[Tensor, " batch"],
    *,
    beta: float = 0.1,
    loss_type: str = "sigmoid",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Other losses on DPO's margin m = h_chosen - h_rejected.

    sigmoid: -(1 - ε) log σ(β m) - ε log σ(-β m), for labels of which a share ε is wrong
    hinge:   max(0, 1 - β m)
    ipo:     (m - 1 / (2β))²  (Azar et al., 2023)
    """
    margin = (chosen - ref_chosen) - (rejected - ref_rejected)
    if loss_type == "hinge":
        return torch.relu(1 - beta * margin).mean()
    if loss_type == "ipo":
        return ((margin - 1 / (2 * beta)) ** 2).mean()
    if loss_type != "sigmoid":
        raise InputError(f"loss_type must be sigmoid, hinge or ipo, not {loss_type!r}.")
    right, wrong = F.logsigmoid(beta * margin), F.logsigmoid(-beta * margin)
    return -((1 - label_smoothing) * right + label_smoothing * wrong).mean()
