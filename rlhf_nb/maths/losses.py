"""The losses of every method. Each returns one number, to be minimised."""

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


def implicit_reward(
    logprobs: Float[Tensor, " batch"], ref_logprobs: Float[Tensor, " batch"], *, beta: float = 0.1
) -> Float[Tensor, " batch"]:
    """r = β (log π(reply) - log π_ref(reply)): the reward for which π is the best policy."""
    return beta * (logprobs - ref_logprobs)


def ipo_loss(
    chosen: Float[Tensor, " batch"], rejected: Float[Tensor, " batch"], *, beta: float = 0.1
) -> Tensor:
    """((r_chosen - r_rejected - ½) / β)² on implicit rewards, averaged (Azar et al., 2023)."""
    return (((chosen - rejected - 0.5) / beta) ** 2).mean()


def likelihood_loss(
    logprobs: Float[Tensor, "batch time"], mask: Bool[Tensor, "batch time"]
) -> Tensor:
    """-log π per token of each reply, averaged over replies, so that each weighs the same."""
    return -(logprobs.where(mask, 0.0).sum(dim=1) / mask.sum(dim=1)).mean()


def grpo_loss(
    logprobs: Float[Tensor, "batch time"],
    old_logprobs: Float[Tensor, "batch time"],
    advantages: Float[Tensor, " batch"],
    mask: Bool[Tensor, "batch time"],
    *,
    clip: float = 0.2,
    divide_by_length: bool = True,
) -> Tensor:
    """PPO's clipped loss, with one advantage for all of a reply's tokens (Shao et al., 2024).

    A reply's loss is the mean over its tokens, or their sum. Replies are then averaged.
    """
    ratio, gain = (logprobs - old_logprobs).where(mask, 0.0).exp(), advantages[:, None]
    losses = torch.maximum(-gain * ratio, -gain * ratio.clamp(1 - clip, 1 + clip))
    totals = losses.where(mask, 0.0).sum(dim=1)
    return (totals / mask.sum(dim=1) if divide_by_length else totals).mean()


def length_aware_loss(
    chosen: Float[Tensor, " batch"],
    rejected: Float[Tensor, " batch"],
    for_length: Float[Tensor, " batch"],
) -> Tensor:
    """-log σ(r_chosen - r_rejected + b), averaged. b is the log-odds that length alone explains."""
    return -F.logsigmoid(chosen - rejected + for_length).mean()
