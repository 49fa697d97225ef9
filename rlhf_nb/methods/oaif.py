"""Online DPO: the policy learns from an annotator's verdicts on its own samples."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from rlhf_nb.maths import best_and_worst, dpo_loss, sequence_logprobs
from rlhf_nb.methods import Formula, Optimiser, Stats
from rlhf_nb.methods.batches import Pairs
from rlhf_nb.methods.monitors import DPOMonitor
from rlhf_nb.models import LanguageModel, Sampling
from rlhf_nb.records import Row
from rlhf_nb.rewards import Reward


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
    """One update per batch of prompts: sample, score, make pairs, and prefer the better reply."""
    monitor = DPOMonitor(beta)

    def loss_of(pairs: Pairs) -> Tensor:
        both = pairs.both
        with torch.no_grad():
            ref_chosen, ref_rejected = total(reference.logprobs(both), both.mask).chunk(2)
        chosen, rejected = total(policy.logprobs(both), both.mask).chunk(2)
        monitor.see(chosen, rejected, ref_chosen, ref_rejected)
        return loss(chosen, rejected, ref_chosen, ref_rejected, beta=beta)

    for rows in batches:
        samples = policy.sample(rows, sampling, samples_per_prompt)
        scores = annotator.of(samples).view(len(rows), samples_per_prompt)
        pairs = Pairs.picked(samples, scores, pair).without_ties()
        yield optimiser.update(pairs, loss_of) | monitor.step(pairs, scores)
