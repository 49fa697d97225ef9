"""How the lesson's exercises are checked."""

import torch
from torch import Tensor, tensor

from rlhf_nb import maths
from rlhf_nb.teaching._exercise import Case, Dice, Exercise
from rlhf_nb.teaching.updates import UPHILL, grpo_update, random_replies, random_table


def _groups(d: Dice) -> Case:
    return {"scores": d.numbers(d.batch, d.time + 1)}


def _centred(scores: Tensor) -> Tensor:
    return scores - scores.mean(1, keepdim=True)


EXERCISES = [
    Exercise(
        maths.rloo_advantages,
        "Leaving one out",
        hint="The others' sum is the row's sum, with `keepdim=True`, minus the reply's own score.",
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
        grpo_update,
        "A whole round of GRPO",
        hint="`table.log_softmax(-1)[states, tokens]` gives every token's log-probability. Flatten "
        "the advantages to one for each reply. Start from `logits.detach().requires_grad_()`, and "
        "use `torch.autograd.grad(loss, logits)[0]`.",
        inputs=lambda d: {
            "logits": random_table(d),
            **random_replies(d, d.batch * (d.time + 1)),
            "scores": d.numbers(d.batch, d.time + 1),
        },
        options={"rate": 0.3},
        mistakes={
            UPHILL: lambda *a, rate=1.0: grpo_update(*a, rate=-rate),
            "Check the mask: padding must count neither in a reply's sum nor in its length.": (
                lambda z, s, a, m, r, **k: grpo_update(z, s, a, torch.ones_like(m), r, **k)
            ),
        },
    ),
]
