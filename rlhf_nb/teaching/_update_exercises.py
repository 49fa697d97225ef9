"""The exercises that ask for a whole update, on the small world."""

import torch
from torch import Tensor

from rlhf_nb.teaching import world
from rlhf_nb.teaching._exercise import Case, Dice, Exercise
from rlhf_nb.teaching.updates import dpo_update, grpo_update, ppo_update, written


def _table(d: Dice) -> Tensor:
    return (world.REFERENCE + d.numbers(*world.REFERENCE.shape) / 2).round(decimals=2)


def _replies(d: Dice, count: int) -> Case:
    first = 0 if d.padded else len(world.STATES)  # from there on, all have three words
    return written(first + d.integers(len(world.REPLIES) - first, count))


_UPHILL = "The step goes uphill. Subtract the gradient of the loss."

UPDATES = [
    Exercise(
        ppo_update,
        "ppo",
        "A whole round of PPO",
        hint="`table.log_softmax(-1)[states, tokens]` gives every token's log-probability. Work "
        "out the advantages once, before the loop. In it, start from "
        "`logits.detach().requires_grad_()`, and use `torch.autograd.grad(loss, logits)[0]`.",
        inputs=lambda d: {
            "logits": _table(d),
            "ref_logits": _table(d),
            "values": d.numbers(len(world.STATES)),
            **_replies(d, d.batch),
            "scores": d.row(),
        },
        options={"beta": 0.1, "rate": 0.3},
        mistakes={
            "The KL penalty is missing.": lambda *a, beta=0, **k: ppo_update(*a, beta=0, **k),
            "The KL penalty has the wrong sign.": (
                lambda *a, beta=0.5, **k: ppo_update(*a, beta=-beta, **k)
            ),
            "The values are not subtracted.": (
                lambda z, q, v, *a, **k: ppo_update(z, q, 0 * v, *a, **k)
            ),
            _UPHILL: lambda *a, rate=1.0, **k: ppo_update(*a, rate=-rate, **k),
        },
    ),
    Exercise(
        dpo_update,
        "dpo",
        "A whole update of DPO",
        hint="`table.log_softmax(-1)[states, tokens]` gives every token's log-probability, and "
        "`chunk(2)` parts the two sides. Start from `logits.detach().requires_grad_()`, and use "
        "`torch.autograd.grad(loss, logits)[0]`.",
        inputs=lambda d: {"logits": _table(d), "ref_logits": _table(d), **_replies(d, 2 * d.batch)},
        options={"beta": 0.1, "rate": 0.3},
        mistakes={
            "β is missing.": lambda *a, beta=1, **k: dpo_update(*a, beta=1, **k),
            _UPHILL: lambda *a, rate=1.0, **k: dpo_update(*a, rate=-rate, **k),
        },
    ),
    Exercise(
        grpo_update,
        "grpo",
        "A whole round of GRPO",
        hint="`table.log_softmax(-1)[states, tokens]` gives every token's log-probability. Flatten "
        "the advantages to one for each reply. Start from `logits.detach().requires_grad_()`, and "
        "use `torch.autograd.grad(loss, logits)[0]`.",
        inputs=lambda d: {
            "logits": _table(d),
            **_replies(d, d.batch * (d.time + 1)),
            "scores": d.numbers(d.batch, d.time + 1),
        },
        options={"rate": 0.3},
        mistakes={
            _UPHILL: lambda *a, rate=1.0: grpo_update(*a, rate=-rate),
            "Check the mask: padding must count neither in a reply's sum nor in its length.": (
                lambda z, s, a, m, r, **k: grpo_update(z, s, a, torch.ones_like(m), r, **k)
            ),
        },
    ),
]
