"""The exercises of lessons 03 and 04: credit for tokens, and what to do with it."""

import torch
import torch.nn.functional as F
from torch import Tensor, tensor

from rlhf_nb import maths
from rlhf_nb.teaching._exercise import Case, Dice, Exercise


def _score_at(scores: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
    return scores[:, None] * (torch.arange(mask.shape[1]) == positions[:, None])


def _penalty(logprobs: Tensor, ref_logprobs: Tensor, mask: Tensor, beta: float) -> Tensor:
    return -beta * (logprobs - ref_logprobs) * mask


def _clipped(ratio: Tensor, clip: float) -> Tensor:
    return ratio.clamp(1 - clip, 1 + clip)


def _token_losses(new: Tensor, old: Tensor, a: Tensor, mask: Tensor, clip: float) -> Tensor:
    return torch.maximum(-a * (new - old).exp(), -a * _clipped((new - old).exp(), clip)) * mask


def _candidates(d: Dice) -> Case:
    logits = d.numbers(d.batch, d.time + 2)
    best = logits.topk(d.time).indices
    return {"logits": logits, "candidates": best, "values": d.grid(), "strength": 2.0}


POLICY = [
    Exercise(
        maths.kl_shaped_rewards,
        "ppo",
        "Rewards with a KL penalty",
        hint="Each row's last real token is at `mask.sum(dim=1) - 1`. Index the rows with "
        "`torch.arange(len(scores))`.",
        inputs=lambda d: {
            "scores": d.row(),
            "logprobs": d.grid(-3, 0),
            "ref_logprobs": d.grid(-3, 0),
            "mask": d.mask(),
            "beta": 0.5,
        },
        options={"beta": 0.05},
        mistakes={
            "The penalty has the wrong sign: it pays the policy for leaving the reference.": (
                lambda s, p, q, m, beta: maths.kl_shaped_rewards(s, q, p, m, beta=beta)
            ),
            "The score goes on the last real token only, not on every token.": (
                lambda s, p, q, m, beta: _penalty(p, q, m, beta) + s[:, None] * m
            ),
            "The last column may be padding. Find each row's last real token from the mask.": (
                lambda s, p, q, m, beta: (
                    _penalty(p, q, m, beta) + F.pad(s[:, None], (m.shape[1] - 1, 0))
                )
            ),
            "Off by one: the last real token is at length - 1.": (
                lambda s, p, q, m, beta: _penalty(p, q, m, beta) + _score_at(s, m.sum(1), m)
            ),
            "Add the score to the last token's penalty; you replaced it.": (
                lambda s, p, q, m, beta: _penalty(p, q, m, beta).scatter(
                    1, m.sum(1, keepdim=True) - 1, s[:, None]
                )
            ),
            "The score is missing.": lambda s, p, q, m, beta: _penalty(p, q, m, beta),
        },
    ),
    Exercise(
        maths.gae,
        "ppo",
        "Generalised advantage estimation",
        hint="Zero the padding of `rewards` and `values` first. Then loop over t from the last "
        "column to the first, carrying V and A of the column to the right; both start at 0.",
        inputs=lambda d: {"rewards": d.grid(), "values": d.grid(), "mask": d.mask()},
        options={"gamma": 0.8, "lam": 0.5},
        mistakes={
            "That is δ alone. Add γ λ A_{t+1}, going backwards.": (
                lambda r, v, m, **k: maths.gae(r, v, m, **k | {"lam": 0})
            ),
            "λ is missing from the recursion.": (
                lambda r, v, m, **k: maths.gae(r, v, m, **k | {"lam": 1})
            ),
            "Those are the returns, A + V. Return A.": (
                lambda r, v, m, **k: maths.gae(r, v, m, **k) + v * m
            ),
            "Off by one: δ_t needs the next value, V_{t+1}, as well as V_t.": (
                lambda r, v, m, gamma=1.0, lam=0.95: maths.gae(
                    r + (gamma - 1) * v, 0 * v, m, gamma=gamma, lam=lam
                )
            ),
            "The values have the wrong sign: δ adds V_{t+1} and subtracts V_t.": (
                lambda r, v, m, **k: maths.gae(r, -v, m, **k)
            ),
        },
    ),
    Exercise(
        maths.clipped_policy_loss,
        "ppo",
        "PPO's clipped loss",
        hint="`torch.maximum` compares two tensors entry by entry. Zero the padding, add up the "
        "whole batch, and divide by `mask.sum()`.",
        inputs=lambda d: {
            "logprobs": d.grid(-1.5, -0.5),
            "old_logprobs": d.grid(-1.5, -0.5),
            "advantages": d.grid(),
            "mask": d.mask(),
        },
        options={"clip": 0.05},
        differentiate=["logprobs"],
        mistakes={
            "Take the larger of the two losses. With the minus signs inside, min is wrong.": (
                lambda p, o, a, m, clip=0.2: -_token_losses(p, o, -a, m, clip).sum() / m.sum()
            ),
            "The clipped term is missing.": (
                lambda p, o, a, m, clip=0.2: maths.clipped_policy_loss(p, o, a, m, clip=1e9)
            ),
            "The unclipped term is missing: a step the wrong way must still be corrected.": (
                lambda p, o, a, m, clip=0.2: maths.masked_mean(
                    -a * _clipped((p - o).exp(), clip), m
                )
            ),
            "The ratio is upside down: it is new over old.": (
                lambda p, o, a, m, **k: maths.clipped_policy_loss(o, p, a, m, **k)
            ),
            "You took a sum where a mean is needed.": (
                lambda p, o, a, m, clip=0.2: _token_losses(p, o, a, m, clip).sum()
            ),
            "Your mean counts the padding. Divide by `mask.sum()`.": (
                lambda p, o, a, m, clip=0.2: _token_losses(p, o, a, m, clip).mean()
            ),
            "Take one mean over all real tokens, not a mean of each reply's mean.": (
                lambda p, o, a, m, clip=0.2: (
                    _token_losses(p, o, a, m, clip).sum(1) / m.sum(1)
                ).mean()
            ),
        },
        edges={
            "Tiny probabilities round to 0. Subtract the logs before `exp`.": {
                "logprobs": tensor([[-120.0, -1.0]]),
                "old_logprobs": tensor([[-120.0, -1.0]]),
                "advantages": tensor([[1.0, -2.0]]),
                "mask": tensor([[True, True]]),
            }
        },
    ),
    Exercise(
        maths.td_lambda_targets,
        "vas",
        "TD(λ) targets",
        hint="Loop over t backwards. Rows end at different places, so at each t let `torch.where` "
        "choose the score in the rows where `t == mask.sum(dim=1) - 1`.",
        inputs=lambda d: {"scores": d.row(), "values": d.grid(), "mask": d.mask()},
        options={"gamma": 0.8, "lam": 0.4},
        mistakes={
            "λ and 1 - λ are swapped: λ weighs the later target.": (
                lambda s, v, m, gamma=1.0, lam=0.95: maths.td_lambda_targets(
                    s, v, m, gamma=gamma, lam=1 - lam
                )
            ),
            "Off by one: G_t uses the next value, V_{t+1}, not V_t.": (
                lambda s, v, m, **k: maths.td_lambda_targets(s, v.roll(1, 1), m, **k)
            ),
            "Those are the advantages, G - V. Return G.": (
                lambda s, v, m, **k: maths.td_lambda_targets(s, v, m, **k) - v * m
            ),
            "The values are not used: that is right only for λ = 1.": (
                lambda s, v, m, **k: maths.td_lambda_targets(s, v, m, **k | {"lam": 1})
            ),
        },
    ),
    Exercise(
        maths.guided_logits,
        "vas",
        "Logits guided by values",
        hint="Centre with `mean(dim=-1, keepdim=True)`. `logits.scatter_add(-1, candidates, x)` "
        "returns a copy with x added at those ids.",
        inputs=_candidates,
        options={"strength": 0.3},
        mistakes={
            "Subtract each row's mean value, or all candidates move against the other tokens.": (
                lambda z, c, v, strength: z.scatter_add(-1, c, strength * v)
            ),
            "Take the mean of each row, not of the whole batch.": (
                lambda z, c, v, strength: z.scatter_add(-1, c, strength * (v - v.mean()))
            ),
            "The sign is reversed: a high value must raise a logit.": (
                lambda z, c, v, strength: maths.guided_logits(z, c, -v, strength=strength)
            ),
            "Add to the candidates' logits; you replaced them.": (
                lambda z, c, v, strength: z.scatter(-1, c, strength * (v - v.mean(-1, True)))
            ),
            "Multiply by the strength; you divided.": (
                lambda z, c, v, strength: maths.guided_logits(z, c, v, strength=1 / strength)
            ),
        },
    ),
]
