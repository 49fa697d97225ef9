"""Sums and means that count real tokens only."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor


def masked_logprobs(
    logits: Float[Tensor, "batch time vocab"],
    tokens: Int[Tensor, "batch time"],
    mask: Bool[Tensor, "batch time"],
) -> Float[Tensor, "batch time"]:
    """log π(a_t | s_t) for each real token, and 0 on padding.

    `logits[:, t]` is the prediction for `tokens[:, t]`: the shift by one has already been made.
    """
    logprobs = logits.log_softmax(dim=-1).gather(-1, tokens[..., None]).squeeze(-1)
    return logprobs.where(mask, 0.0)


def sequence_logprobs(
    logprobs: Float[Tensor, "batch time"], mask: Bool[Tensor, "batch time"]
) -> Float[Tensor, " batch"]:
    """log π(reply | prompt) = Σ_t log π(a_t | s_t): a sum over real tokens, never a mean."""
    return logprobs.where(mask, 0.0).sum(dim=-1)


def masked_mean(x: Float[Tensor, "batch time"], mask: Bool[Tensor, "batch time"]) -> Tensor:
    """The mean over all real tokens of the batch, so a long reply weighs more than a short one."""
    return x.where(mask, 0.0).sum() / mask.sum().clamp(min=1)


def whiten(
    x: Float[Tensor, "batch time"], mask: Bool[Tensor, "batch time"]
) -> Float[Tensor, "batch time"]:
    """(x - mean) / √(variance + 1e-8) over real tokens, and 0 on padding."""
    centred = (x - masked_mean(x, mask)).where(mask, 0.0)
    return centred * torch.rsqrt(masked_mean(centred**2, mask) + 1e-8)
