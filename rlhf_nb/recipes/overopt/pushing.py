"""Lesson 09's experiment: labels from the gold reward, and best-of-N on a proxy."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from rlhf_nb.evaluation.verdict import headline, write_heldout
from rlhf_nb.files import write_json
from rlhf_nb.maths import best_of_n_weights
from rlhf_nb.maths.groups import doublings
from rlhf_nb.recipes.overopt import Overopt
from rlhf_nb.recipes.overopt.pool import Pool
from rlhf_nb.recipes.run import LessonRun
from rlhf_nb.training.stage import seed_from

Scores = Float[Tensor, "prompt reply proxy"]


def draw_labels(
    pool: Pool, count: int, s: Overopt, chance: Callable[[Tensor, Tensor], Tensor]
) -> list[Int[Tensor, "side proxy"]]:
    """`count` comparisons for each proxy, as places in the flattened pool, the chosen one first.

    `chance(gold_gap, extra_words)` is the labeller's chance of choosing a pair's first reply.
    """
    dice = torch.Generator().manual_seed(seed_from(s.seed, "labels", count))
    (prompts, each), shape = pool.gold.shape, (count * s.repeats,)
    start = each * torch.randint(prompts, shape, generator=dice)
    one = torch.randint(each, shape, generator=dice)
    other = (one + torch.randint(1, each, shape, generator=dice)) % each
    pairs = torch.stack([start + one, start + other])
    gold, words = pool.gold.flatten()[pairs] / s.label_temperature, pool.words.flatten()[pairs]
    first = torch.rand(shape, generator=dice) < chance(gold[0] - gold[1], words[0] - words[1])
    return list(pairs.where(first, pairs.flip(0)).view(2, count, s.repeats).unbind(1))


def pushed(
    pool: Pool, scores: Scores, weights: Callable[[int, int], Tensor] = best_of_n_weights
) -> dict[str, Float[Tensor, "n prompt"]]:
    """What best-of-N gets, at each of `doublings`, averaged over the proxies.

    `proxy` is its own score, minus that of the prompt's average reply.
    """
    size, order = scores.shape[1], scores.argsort(dim=1, stable=True)
    chances = torch.stack([weights(size, n) for n in doublings(size)])
    measures = {
        "proxy": scores - scores.mean(dim=1, keepdim=True),
        "gold": pool.gold[..., None].expand_as(scores),
        "words": pool.words[..., None].expand_as(scores),
    }
    return {k: chances @ x.gather(1, order).mean(dim=2).T for k, x in measures.items()}


def picks(pool: Pool, scores: Scores, n: int) -> list[dict[str, Any]]:
    """For each prompt, the first proxy's favourite among the first n replies."""
    own = scores[..., 0] - scores[..., 0].mean(dim=1, keepdim=True)
    return [
        {"reply": pool.replies[i][j], "proxy": own[i, j].item(), "gold": pool.gold[i, j].item()}
        for i, j in enumerate(own[:, :n].argmax(dim=1).tolist())
    ]


def save_picks(run: LessonRun[Overopt], pool: Pool, scores: Mapping[str, Scores]) -> None:
    """Write `picks.json`, which the widget reads."""
    ns = doublings(pool.gold.shape[1])
    record = {
        "format": 1,
        "n": ns,
        "prompts": [row["prompt"] for row in pool.rows],
        "picks": {name: [picks(pool, each, n) for n in ns] for name, each in scores.items()},
    }
    run.write(lambda: write_json(run.folder / "picks.json", record))


def fall_from_peak(
    run: LessonRun[Overopt], pool: Pool, scores: Scores, gold: Sequence[Tensor] | Tensor, peak: int
) -> dict[str, Any]:
    """Write `heldout.jsonl`, and return the headline. `peak` is a place in `doublings`."""
    ns = doublings(pool.gold.shape[1])
    before, after = ([p["reply"] for p in picks(pool, scores, ns[i])] for i in (peak, -1))
    write_heldout(run, pool.rows, before, after, ("fact", "news"))
    name = f"gold under the weakest proxy: best of {ns[peak]}, its peak, then of {ns[-1]}"
    return headline(name, gold[peak], gold[-1], pool.cases)
