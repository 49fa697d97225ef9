"""Online DPO: the policy learns from an annotator's verdicts on its own samples."""

import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from rlhf_nb.maths import best_and_worst, dpo_loss, sequence_logprobs
from rlhf_nb.methods import Formula, Stats
from rlhf_nb.models.language import LanguageModel
from rlhf_nb.models.samples import Samples, Sampling
from rlhf_nb.records import Row
from rlhf_nb.rewards import Reward
from rlhf_nb.runs.optimiser import Optimiser


def oaif(
    policy: LanguageModel,
    reference: LanguageModel,
    annotator: Reward,
    batches: Iterable[list[Row]],
    optimiser: Optimiser,
    sampling: Sampling,
    *,
    samples_per_prompt: int = 4,
    beta: float = 0.1,
    pair: Callable[[Tensor], tuple[Tensor, Tensor]] = best_and_worst,
    total: Formula = sequence_logprobs,
    loss: Formula = dpo_loss,
) -> Iterator[Stats]:
    """One update per batch of prompts: sample, rank, and prefer each prompt's best to its worst."""
    for rows in batches:
        samples = policy.sample(rows, sampling, samples_per_prompt)
        scores = annotator.of(samples).view(len(rows), samples_per_prompt)
        best, worst = pair(scores)  # prompts whose samples all tie give no pair
        seen = []
        for part, share in optimiser.micro_batches(torch.ones(len(best))):
            both = samples[torch.cat([best[part], worst[part]])]
            with torch.no_grad():
                ref = total(reference.logprobs(both), both.mask).view(2, -1)
            now = total(policy.logprobs(both), both.mask).view(2, -1)
            value = loss(now[0], now[1], ref[0], ref[1], beta=beta)
            optimiser.backward(share * value)
            seen.append(torch.cat([now, beta * (now - ref), value.expand(1, len(part))]).detach())
        stats = _stats(samples, scores, best, worst, seen) | {
            "learning_rate": optimiser.learning_rate
        }
        optimiser.step()
        yield stats


def _stats(
    samples: Samples, scores: Tensor, best: Tensor, worst: Tensor, seen: list[Tensor]
) -> Stats:
    """With no pair at all, the step reports the loss of a tie: log 2."""
    table = torch.cat(seen, dim=1) if seen else torch.tensor([[0.0]] * 4 + [[math.log(2)]])
    names = ("chosen_logprob", "rejected_logprob", "chosen_reward", "rejected_reward", "loss")
    n = scores.shape[1]
    pairs = {int(b) // n: (int(b) % n, int(w) % n) for b, w in zip(best, worst, strict=True)}
    groups = [
        {
            "prompt": samples[i * n].row["prompt"],
            "replies": samples.replies[i * n : (i + 1) * n],
            "rewards": scores[i].tolist(),
            "chosen": pairs[i][0] if i in pairs else None,
            "rejected": pairs[i][1] if i in pairs else None,
        }
        for i in range(min(len(scores), 3))
    ]
    return dict(zip(names, table.mean(dim=1).tolist(), strict=True)) | {
        "margin": (table[2] - table[3]).mean().item(),
        "accuracy": (table[2] > table[3]).float().mean().item(),
        "reward": scores.mean().item(),
        "ties": len(scores) - len(best),
        "details": {"groups": groups},
    }
