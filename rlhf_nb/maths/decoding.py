"""From logits to the next token."""

import math

import torch
from jaxtyping import Float, Int
from torch import Tensor


def guided_logits(
    logits: Float[Tensor, "batch vocab"],
    candidates: Int[Tensor, "batch k"],
    values: Float[Tensor, "batch k"],
    *,
    strength: float,
) -> Float[Tensor, "batch vocab"]:
    """Value-augmented sampling (Han et al., 2024): z_i ← z_i + strength (v_i - mean v).

    Only the k candidates move. Every other token counts as average, and can still be drawn.
    """
    centred = values - values.mean(dim=-1, keepdim=True)
    return logits.scatter_add(-1, candidates, strength * centred)


def next_token_logprobs(
    logits: Float[Tensor, "batch vocab"],
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
) -> Float[Tensor, "batch vocab"]:
    """The distribution to draw from: temperature, then top-k, then top-p. 0 degrees is greedy."""
    if temperature == 0:
        return torch.full_like(logits, -math.inf).scatter_(-1, logits.argmax(-1, keepdim=True), 0.0)
    logits = logits / temperature
    if top_k or top_p < 1:
        vocab = logits.shape[-1]
        best, tokens = logits.topk(min(top_k or vocab, vocab))
        probabilities = best.softmax(dim=-1)
        if top_p < 1:
            best = best.masked_fill(probabilities.cumsum(-1) - probabilities >= top_p, -math.inf)
        logits = torch.full_like(logits, -math.inf).scatter_(-1, tokens, best)
    return logits.log_softmax(dim=-1)


def draw(
    logprobs: Float[Tensor, "batch vocab"], uniform: Float[Tensor, " batch"]
) -> Int[Tensor, " batch"]:
    """Turn one number in [0, 1) per row into a token, by inverting the cumulative distribution.

    Two models given the same numbers draw alike where they agree, which steadies comparisons.
    """
    # CUDA adds up in blocks, and in float32 their rounding gives an impossible token a chance.
    precision = torch.float64 if logprobs.is_cuda else None
    cumulative = logprobs.softmax(dim=-1).cumsum(dim=-1, dtype=precision)
    point = (1 - uniform[:, None]) * cumulative[:, -1:]  # above 0: an impossible token never wins
    return torch.searchsorted(cumulative, point).squeeze(-1)
