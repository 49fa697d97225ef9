"""Lesson 07's table policies: GRPO's divisions, computed exactly, and DAPO's and GSPO's changes."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlhf_nb.maths import group_advantages, mean_interval
from rlhf_nb.methods.batches import silent
from rlhf_nb.views import Table, with_interval

Point = dict[str, float]
TOTALS = torch.arange(4, 20, 2)  # the prompts of the digit task
POSITIONS, TOKENS = 6, 6  # token 0 ends the reply, and the others are the digits 1 to 5
GROUPS, GROUP_SIZE = 8, 8
LEARNING_RATE = 20  # large enough that the clip acts


def expected_step(
    logits: Tensor, scores: Tensor, lengths: Tensor, n: int, *, by_deviation: bool, by_length: bool
) -> Tensor:
    """GRPO's step on one prompt, averaged over every possible group of n replies.

    Each reply has a logit, a score and a length. Its first token decides all the others.
    """
    groups = torch.cartesian_prod(*[torch.arange(len(logits))] * n)
    advantages = group_advantages(scores[groups], divide=by_deviation)
    weights = advantages / lengths[groups] if by_length else advantages
    logits = logits.detach().requires_grad_()
    logprobs = logits.log_softmax(dim=0)[groups]
    chance = logprobs.detach().sum(dim=1).exp()  # of drawing each group
    return torch.autograd.grad(chance @ (weights * logprobs).mean(dim=1), logits)[0]


def variant_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    *,
    low: float = 0.2,
    high: float = 0.2,
    token_level: bool = False,
    sequence_ratio: bool = False,
) -> Tensor:
    """GRPO's loss, unless an option changes it. `advantages` is (reply), the rest (reply, time)."""
    log_ratio, lengths = (logprobs - old_logprobs).where(mask, 0.0), mask.sum(dim=1)
    if sequence_ratio:  # GSPO: every token gets its reply's mean log-ratio
        log_ratio = (log_ratio.sum(dim=1) / lengths)[:, None]
    ratio, gain = log_ratio.exp(), advantages[:, None]
    losses = torch.maximum(-gain * ratio, -gain * ratio.clamp(1 - low, 1 + high))
    totals = (losses * mask).sum(dim=1)
    return totals.sum() / lengths.sum() if token_level else (totals / lengths).mean()


class Groups(NamedTuple):
    prompts: Tensor  # (group), as indices into TOTALS
    tokens: Tensor  # (group, reply, time)
    mask: Tensor  # (group, reply, time)
    scores: Tensor  # (group, reply)


def dynamic_sampling(sample: Callable[[], Groups], most: int = 8) -> tuple[Groups, int]:
    """A batch with no silent group, and how many batches were sampled to fill it.

    After `most` batches it stops, and the batch is then smaller.
    """
    kept: list[Groups] = []
    while len(kept) < most and sum(len(part.scores) for part in kept) < GROUPS:
        groups = sample()
        differ = ~silent(groups.scores)
        kept.append(Groups(*(field[differ] for field in groups)))
    return Groups(*(torch.cat(field)[:GROUPS] for field in zip(*kept, strict=True))), len(kept)


def write_digits(logits: Tensor, prompts: Tensor, n: int, generator: torch.Generator) -> Groups:
    """n replies to each prompt. A reply scores 1 if its digits add up to the prompt's total."""
    chances = logits.detach()[prompts].softmax(dim=-1).flatten(0, 1)
    drawn = torch.multinomial(chances, n, replacement=True, generator=generator)
    tokens = drawn.view(len(prompts), POSITIONS, n).transpose(1, 2)
    ends = (tokens == 0).long()
    mask = ends.cumsum(dim=-1) == ends  # no end came earlier
    right = (tokens * mask).sum(dim=-1) == TOTALS[prompts, None]
    return Groups(prompts, tokens, mask, right.float())


def train_digits(
    seed: int, *, dynamic: bool = False, rounds: int = 50, updates: int = 8, **options: Any
) -> list[Point]:
    """Train a table of logits, (prompt, position, token), by `variant_loss` with these options."""
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(len(TOTALS), POSITIONS, TOKENS, generator=generator)

    def sample() -> Groups:
        prompts = torch.randint(len(TOTALS), (GROUPS,), generator=generator)
        return write_digits(logits, prompts, GROUP_SIZE, generator)

    def measured() -> Point:
        groups = write_digits(logits, torch.arange(len(TOTALS)), 128, generator)
        entropy = -(_logprobs(logits, groups) * groups.mask.flatten(0, 1)).sum(dim=1).mean()
        return {"accuracy": groups.scores.mean().item(), "entropy": entropy.item()}

    history: list[Point] = [{"step": 0.0, "replies": 0.0, "clipped": 0.0} | measured()]
    replies = pushed = clipped = 0
    for step in range(1, rounds + 1):
        groups, batches = dynamic_sampling(sample) if dynamic else (sample(), 1)
        replies += batches * GROUPS * GROUP_SIZE
        if len(groups.scores):
            advantages, mask = group_advantages(groups.scores).flatten(), groups.mask.flatten(0, 1)
            old, active = _logprobs(logits, groups), mask & (advantages != 0)[:, None]
            for _ in range(updates):
                new = _logprobs(logits.requires_grad_(), groups)
                loss = variant_loss(new, old, advantages, mask, **options)
                gradient, per_token = torch.autograd.grad(loss, (logits, new))
                logits = logits.detach() - LEARNING_RATE * gradient
                # A token with an advantage has no gradient only where the clip acts.
                pushed += int(active.sum())
                clipped += int((per_token[active] == 0).sum())
        counts = {"step": step, "replies": replies, "clipped": clipped / max(pushed, 1)}
        history.append(counts | measured())
    return history


def _logprobs(logits: Tensor, groups: Groups) -> Tensor:
    """Of each token, as (reply, time)."""
    rows = groups.prompts[:, None, None], torch.arange(POSITIONS), groups.tokens
    return logits.log_softmax(dim=-1)[rows].flatten(0, 1)


def mean_history(histories: Sequence[Sequence[Point]]) -> list[Point]:
    """Each round's mean over the seeds."""
    rounds = zip(*histories, strict=True)
    return [{key: fmean(point[key] for point in same) for key in same[0]} for same in rounds]


def against_first(points: Mapping[str, Sequence[Point]], *keys: str, paired: str) -> Table:
    """Each method's means over seeds, and how its `paired` differs from the first method's."""
    first, rows = next(iter(points.values())), {}
    for name, seeds in points.items():
        row: dict[str, Any] = {key: fmean(point[key] for point in seeds) for key in keys}
        if "replies" in row:
            row["replies"] = round(row["replies"])
        if seeds is not first:
            gaps = [a[paired] - b[paired] for a, b in zip(seeds, first, strict=True)]
            row[f"difference in {paired} (95% interval)"] = with_interval(mean_interval(gaps), "+z")
        rows[name] = row
    return Table.named(rows)
