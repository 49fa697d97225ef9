"""The exercises of lessons 00 to 02: probabilities, scores and preferences."""

import math

import torch
import torch.nn.functional as F
from torch import tensor

from rlhf_nb import maths
from rlhf_nb.teaching import exact
from rlhf_nb.teaching._exercise import Exercise

SCORING = [
    Exercise(
        exact.preference_probability,
        "foundations",
        "The chance of a preference",
        hint="σ is `torch.sigmoid`. Equal rewards must give one half.",
        inputs=lambda d: {"first": d.row(), "second": d.row()},
        mistakes={
            "The sign is reversed: that is the chance that the second reply wins.": (
                lambda a, b: torch.sigmoid(b - a)
            ),
            "That is the log of the probability.": lambda a, b: F.logsigmoid(a - b),
            "Subtract first, then apply σ once.": lambda a, b: a.sigmoid() - b.sigmoid(),
        },
        edges={
            "`exp` overflows on large rewards. Subtract them first, and use `torch.sigmoid`.": {
                "first": tensor([200.0]),
                "second": tensor([199.0]),
            }
        },
    ),
    Exercise(
        exact.exact_kl,
        "foundations",
        "The KL divergence",
        hint="The inputs are logs already, so π(y) is `logprobs.exp()`.",
        inputs=lambda d: {
            "logprobs": d.row().log_softmax(0),
            "ref_logprobs": d.row().log_softmax(0),
        },
        mistakes={
            "That is KL(π_ref ‖ π). Weight each reply by π, not by π_ref.": (
                lambda p, q: exact.exact_kl(q, p)
            ),
            "You took a mean where a sum is needed.": lambda p, q: exact.exact_kl(p, q) / len(p),
            "Weight each reply by its probability π(y).": lambda p, q: (p - q).sum(),
            "The weights are probabilities, not their logs.": lambda p, q: (p * (p - q)).sum(),
        },
        edges={
            "Tiny probabilities round to 0. Subtract the logs; do not divide.": {
                "logprobs": tensor([0.0, -200.0]),
                "ref_logprobs": tensor([0.5, 0.5]).log(),
            }
        },
    ),
    Exercise(
        exact.optimal_logprobs,
        "foundations",
        "The best policy",
        hint="Take the log of the formula. `log_softmax` subtracts log Z for you.",
        inputs=lambda d: {"ref_logprobs": d.row().log_softmax(0), "rewards": d.row(), "beta": 0.5},
        options={"beta": 1.7},
        mistakes={
            "Z is missing: the probabilities must sum to 1.": lambda q, r, beta: q + r / beta,
            "Divide the rewards by β; you multiplied.": (
                lambda q, r, beta: (q + r * beta).log_softmax(0)
            ),
            "Return log-probabilities, not probabilities.": (
                lambda q, r, beta: (q + r / beta).softmax(0)
            ),
            "The reference is missing.": lambda q, r, beta: (r / beta).log_softmax(0),
        },
        edges={
            "`exp` overflows when β is small. Stay in logs, with `log_softmax`.": {
                "ref_logprobs": tensor([0.5, 0.5]).log(),
                "rewards": tensor([2.0, 0.0]),
                "beta": 0.01,
            }
        },
    ),
    Exercise(
        maths.masked_logprobs,
        "evaluator",
        "Log-probabilities of a reply's tokens",
        hint="Take `log_softmax` over the vocabulary. `gather(-1, tokens[..., None])` then picks "
        "one entry at each position, and `torch.where` applies the mask.",
        inputs=lambda d: {
            "logits": d.numbers(d.batch, d.time, d.time + 1),
            "tokens": d.integers(d.time + 1, d.batch, d.time),
            "mask": d.mask(),
        },
        differentiate=["logits"],
        mistakes={
            "Those are raw logits. Apply `log_softmax` first.": (
                lambda z, a, m: z.gather(-1, a[..., None])[..., 0] * m
            ),
            "Those are probabilities. Return their logs.": (
                lambda z, a, m: maths.masked_logprobs(z, a, m).exp() * m
            ),
            "The softmax runs over time. It must run over the vocabulary, the last axis.": (
                lambda z, a, m: z.log_softmax(1).gather(-1, a[..., None])[..., 0] * m
            ),
            "Off by one: the logits are already aligned with the tokens.": (
                lambda z, a, m: maths.masked_logprobs(z.roll(1, 1), a, m)
            ),
        },
        edges={
            "An unlikely token's probability rounds to 0. Use `log_softmax`, in one step.": {
                "logits": tensor([[[100.0, -100.0]]]),
                "tokens": tensor([[1]]),
                "mask": tensor([[True]]),
            }
        },
    ),
    Exercise(
        maths.yes_no_score,
        "evaluator",
        "A score from yes and no",
        hint="`.clamp(min=1e-12)` keeps u above 0. An evaluator that says neither word scores 0.",
        inputs=lambda d: {"yes": d.row(0.02, 0.55), "no": d.row(0.02, 0.4)},
        mistakes={
            "u is missing: give half of it to each side.": lambda y, n: (y / n).log(),
            "Each side gets half of u, not all of it.": lambda y, n: ((1 - n) / (1 - y)).log(),
            "Those are the odds. Return their log.": lambda y, n: maths.yes_no_score(y, n).exp(),
        },
        edges={
            "A certain evaluator leaves u = 0. Clamp u, so that the score stays finite.": {
                "yes": tensor([1.0, 0.0]),
                "no": tensor([0.0, 1.0]),
            }
        },
    ),
    Exercise(
        maths.soft_minimum,
        "evaluator",
        "The soft minimum",
        hint="w exp(x) = exp(log w + x), so one `torch.logsumexp` over the last axis does it.",
        inputs=lambda d: {"scores": d.grid(), "weights": d.numbers(d.time, low=0.5, high=3)},
        options={"tau": 0.4},
        mistakes={
            "The weights must first be scaled to sum to 1.": (
                lambda s, w, tau=1.0: maths.soft_minimum(s, w, tau=tau) - tau * w.sum().log()
            ),
            "That is a soft maximum. Check both minus signs.": (
                lambda s, w, tau=1.0: -maths.soft_minimum(-s, w, tau=tau)
            ),
            "The weights are not used.": (
                lambda s, w, tau=1.0: maths.soft_minimum(s, torch.ones_like(w), tau=tau)
            ),
            "The factor τ in front is missing.": (
                lambda s, w, tau=1.0: maths.soft_minimum(s, w, tau=tau) / tau
            ),
        },
        edges={
            "`exp` overflows when τ is small. Use `torch.logsumexp`.": {
                "scores": tensor([[-20.0, 3.0]]),
                "weights": tensor([1.0, 1.0]),
                "tau": 0.1,
            }
        },
    ),
    Exercise(
        maths.bradley_terry_loss,
        "relabel",
        "The Bradley-Terry loss",
        hint="log σ is `torch.nn.functional.logsigmoid`. Equal scores must give log 2 = 0.693.",
        inputs=lambda d: {"chosen": d.row(), "rejected": d.row()},
        differentiate=["chosen", "rejected"],
        mistakes={
            "The sign inside σ is reversed: this would teach the model to prefer `rejected`.": (
                lambda c, r: maths.bradley_terry_loss(r, c)
            ),
            "You took a sum where a mean is needed.": lambda c, r: -F.logsigmoid(c - r).sum(),
            "The log is missing.": lambda c, r: -torch.sigmoid(c - r).mean(),
            "Take the mean last, after log σ.": lambda c, r: -F.logsigmoid((c - r).mean()),
        },
        edges={
            "σ rounds to 0 on a badly wrong pair. Use `torch.nn.functional.logsigmoid`.": {
                "chosen": tensor([-100.0, 100.0]),
                "rejected": tensor([100.0, -100.0]),
            }
        },
    ),
    Exercise(
        maths.should_flip,
        "relabel",
        "Which labels to flip",
        hint="One strict comparison does it all, since any comparison with NaN is False.",
        # Offset so that none ties by chance: ties have their own case, with its own advice.
        inputs=lambda d: {"chosen": d.row(), "rejected": d.row() + 0.001},
        options={"margin": 0.875},
        mistakes={
            "The sign is reversed: you flip the pairs that the model agrees with.": (
                lambda c, r, margin=0.0: c - r > margin
            ),
            "The margin has the wrong sign: a larger one must flip fewer pairs.": (
                lambda c, r, margin=0.0: c - r < margin
            ),
        },
        edges={
            "A tie keeps its label: use `>`, not `>=`.": {
                "chosen": tensor([1.0, 1.0]),
                "rejected": tensor([1.5, 2.0]),
                "margin": 0.5,
            },
            "A pair with a NaN score keeps its label. Negating a comparison flips it.": {
                "chosen": tensor([math.nan, 0.0]),
                "rejected": tensor([1.0, math.nan]),
            },
        },
    ),
]
