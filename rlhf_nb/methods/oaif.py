"""Online DPO: the policy learns from an annotator's verdicts on its own samples."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from rlhf_nb.maths import best_and_worst, dpo_loss, sequence_logprobs
from rlhf_nb.methods import Formula, Stats
from rlhf_nb.methods._stats import oaif_stats
from rlhf_nb.models.language import LanguageModel
from rlhf_nb.models.samples import Samples, Sampling
from rlhf_nb.records import Row
from rlhf_nb.rewards import Reward
from rlhf_nb.runs.training.optimiser import Optimiser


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
        best, worst = _unlike(samples, *pair(scores))  # a prompt whose samples tie gives no pair
        seen = []
        for part, share in optimiser.micro_batches(torch.ones(len(best))):
            both = samples[torch.cat([best[part], worst[part]])]
            with torch.no_grad():
                ref = total(reference.logprobs(both), both.mask).view(2, -1)
            now = total(policy.logprobs(both), both.mask).view(2, -1)
            value = loss(now[0], now[1], ref[0], ref[1], beta=beta)
            optimiser.backward(share * value)
            seen.append(torch.cat([now, beta * (now - ref), value.expand(1, len(part))]).detach())
        stats = oaif_stats(samples, scores, best, worst, seen)
        stats["learning_rate"] = optimiser.learning_rate
        optimiser.step()
        yield stats


def _unlike(samples: Samples, best: Tensor, worst: Tensor) -> tuple[Tensor, Tensor]:
    """Two replies that read the same are a tie, even if a noisy annotator scores them apart."""
    pairs = zip(samples[best].replies, samples[worst].replies, strict=True)
    differ = torch.tensor([a != b for a, b in pairs], dtype=torch.bool)
    return best[differ], worst[differ]
