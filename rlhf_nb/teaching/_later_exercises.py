"""The exercises of lessons 07 to 09: fixed pairs, groups of replies, and proxies."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, tensor

from rlhf_nb import maths
from rlhf_nb.teaching._exercise import Case, Dice, Exercise


def _groups(d: Dice) -> Case:
    return {"scores": d.numbers(d.batch, d.time + 1)}


def _centred(scores: Tensor) -> Tensor:
    return scores - scores.mean(1, keepdim=True)


def _sizes(d: Dice) -> Case:
    size = d.time + d.batch
    return {"size": size, "n": 1 + int(d.integers(size))}


LATER = [
    Exercise(
        maths.implicit_reward,
        "dpo",
        "The implicit reward",
        hint="A ratio of probabilities is a difference of their logs.",
        inputs=lambda d: {"logprobs": d.row(-12, -1), "ref_logprobs": d.row(-12, -1)},
        options={"beta": 0.7},
        differentiate=["logprobs"],
        mistakes={
            "β is missing.": lambda p, q, **k: p - q,
            "These are logs already: subtract them, do not divide.": (
                lambda p, q, beta=0.1: beta * p / q
            ),
            "β multiplies both terms. Check the brackets.": lambda p, q, beta=0.1: beta * p - q,
        },
    ),
    Exercise(
        maths.likelihood_loss,
        "dpo",
        "The chosen reply's likelihood",
        hint="Zero the padding, sum each row, divide by `mask.sum(dim=1)`, and take the mean.",
        inputs=lambda d: {"logprobs": d.grid(-3, 0), "mask": d.mask()},
        differentiate=["logprobs"],
        mistakes={
            "That is one mean over all tokens. Average within each reply first.": maths.sft_loss,
            "Divide each reply's sum by its length.": lambda p, m: -(p * m).sum(1).mean(),
            "Your mean counts the padding.": lambda p, m: -(p * m).mean(),
        },
    ),
    Exercise(
        maths.rloo_advantages,
        "grpo",
        "Leaving one out",
        hint="The others' sum is the row's sum, with `keepdim=True`, less the reply's own score.",
        inputs=_groups,
        mistakes={
            "That mean includes the reply itself. Leave it out.": _centred,
            "There are n - 1 others, not n.": (
                lambda s: s - (s.sum(1, keepdim=True) - s) / s.shape[1]
            ),
            "Compare within each row, not across the batch.": (
                lambda s: s - (s.sum() - s) / (s.numel() - 1)
            ),
        },
    ),
    Exercise(
        maths.group_advantages,
        "grpo",
        "GRPO's advantage",
        hint="`mean` and `std` both take `dim=1, keepdim=True`.",
        inputs=_groups,
        options={"divide": False},
        mistakes={
            "The division by the deviation is missing.": lambda s, **k: _centred(s),
            "Use torch's usual `std`, which divides by n - 1.": (
                lambda s, divide=True: (
                    _centred(s) / (s.std(1, keepdim=True, correction=0) + 1e-4 if divide else 1)
                )
            ),
            "Take the mean and the deviation of each row, not of the whole batch.": (
                lambda s, divide=True: (s - s.mean()) / (s.std() + 1e-4 if divide else 1)
            ),
        },
        edges={
            "A group may score alike. The 1e-4 keeps 0 / 0 away.": {"scores": tensor([[1.0, 1.0]])}
        },
    ),
    Exercise(
        maths.label_chance,
        "overopt",
        "A labeller with a bias",
        hint="Add the two log-odds, and then apply `torch.sigmoid`.",
        inputs=lambda d: {"gold_gap": d.row(), "extra_words": d.row(-9, 9).round(), "bias": 0.3},
        options={"bias": 0.0},
        mistakes={
            "Those are the log-odds. Apply σ.": lambda g, w, bias: g + bias * w,
            "The bias goes inside σ.": lambda g, w, bias: torch.sigmoid(g) + bias * w,
            "This labeller likes the shorter reply.": (
                lambda g, w, bias: torch.sigmoid(g - bias * w)
            ),
        },
    ),
    Exercise(
        maths.best_of_n_weights,
        "overopt",
        "Best-of-N without the luck",
        hint="`math.comb(a, b)` is C(a, b), and 0 if b > a. Make a list, and then a tensor of it.",
        inputs=_sizes,
        mistakes={
            "The order is reversed: the worst reply comes first.": (
                lambda size, n: maths.best_of_n_weights(size, n).flip(0)
            ),
            "Off by one: the worst reply has 0 below it.": (
                lambda size, n: tensor(
                    [math.comb(i + 1, n - 1) / math.comb(size, n) for i in range(size)]
                )
            ),
        },
        edges={
            "C(256, 128) is too large for a tensor. Divide in Python first.": {
                "size": 256,
                "n": 128,
            }
        },
    ),
    Exercise(
        maths.length_aware_loss,
        "overopt",
        "A loss with a length control",
        hint="It is lesson 02's loss with one more term inside `torch.nn.functional.logsigmoid`.",
        inputs=lambda d: {"chosen": d.row(), "rejected": d.row(), "for_length": d.row()},
        differentiate=["chosen", "rejected", "for_length"],
        mistakes={
            "The length term is missing.": lambda c, r, b: maths.bradley_terry_loss(c, r),
            "The length term is added, since it helps to explain the label.": (
                lambda c, r, b: maths.length_aware_loss(c, r, -b)
            ),
            "The length term goes inside σ.": lambda c, r, b: -(F.logsigmoid(c - r) + b).mean(),
        },
    ),
]
