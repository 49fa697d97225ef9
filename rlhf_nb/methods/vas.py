"""Value-augmented sampling, the training half. The decoding half is `models.value.Guide`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf_nb.maths import ScoreScaler, td_lambda_targets, value_loss
from rlhf_nb.methods import Formula, Stats
from rlhf_nb.models.samples import Sample, Samples
from rlhf_nb.models.value import ValueModel
from rlhf_nb.runs import processes
from rlhf_nb.runs.optimiser import Optimiser


@dataclass
class VASConfig:
    """The settings of the same names."""

    scaler: ScoreScaler = field(default_factory=ScoreScaler)
    whiten_rewards: bool = False
    unfinished_penalty: float = 0.0
    epochs: int = 1
    minibatch_size: int | None = None
    gamma: float = 1.0
    lam: float = 0.95


def vas(
    model: ValueModel,
    batches: Iterable[Sequence[tuple[Sample, float]]],
    optimiser: Optimiser,
    config: VASConfig,
    *,
    estimate: Formula = td_lambda_targets,
) -> Iterator[Stats]:
    """Fit V to scored replies, yielding after each update. Nothing is sampled here."""
    c = config
    for batch in batches:
        samples = Samples([sample for sample, _ in batch], model.device)
        scores = _scaled(
            torch.tensor([score for _, score in batch], device=model.device), samples, c
        )
        minibatches = [
            m
            for _ in range(c.epochs)
            for m in torch.randperm(len(batch)).split(c.minibatch_size or len(batch))
        ]
        # The targets stay fixed for the batch. With one update, its own forward pass gives them.
        with torch.no_grad():
            fixed = model.values(samples) if len(minibatches) > 1 else None

        for minibatch in minibatches:
            loss, seen = 0.0, []
            for part, share in optimiser.micro_batches(_trained(samples[minibatch]).sum(dim=1)):
                rows = minibatch[part]
                mask, values = samples[rows].mask, model.values(samples[rows])
                old = values.detach() if fixed is None else fixed[rows, : values.shape[1]]
                targets = estimate(scores[rows], old[:, :-1], mask, gamma=c.gamma, lam=c.lam)
                # Decoding also values the state after the last token, so that is taught the score.
                targets = F.pad(targets, (0, 1)).scatter(
                    1, mask.sum(dim=1, keepdim=True), scores[rows, None]
                )
                trained = _trained(samples[rows])
                loss += optimiser.backward(share * value_loss(values, targets, trained))
                seen.append(torch.stack([values.detach()[trained], targets[trained]]))
            stats = _stats(*torch.cat(seen, dim=1), scores, samples)
            stats |= {"loss": sum(processes.gather(loss)), "learning_rate": optimiser.learning_rate}
            optimiser.step()
            yield stats


def _trained(samples: Samples) -> Tensor:
    """The states that count in the loss: one before each token, and one after the last.

    A row's `response_mask`, with a 0 or 1 for each reply token, leaves some of them out.
    """
    masks = [
        [*(s.row.get("response_mask") or [1] * len(s.reply_ids))[: len(s.reply_ids)]]
        for s in samples
    ]
    whole = [
        mask + [1] * (len(s.reply_ids) + 1 - len(mask))
        for mask, s in zip(masks, samples, strict=True)
    ]
    return samples.pad(whole, torch.bool)


def _scaled(scores: Tensor, samples: Samples, c: VASConfig) -> Tensor:
    scores = scores - c.unfinished_penalty * ~samples.finished
    c.scaler.update([score for part in processes.gather(scores.tolist()) for score in part])
    scores = c.scaler(scores)
    return (
        scores / (scores.std(correction=0) + 1e-8)
        if c.whiten_rewards and scores.std(correction=0) > 0
        else scores
    )


def _stats(values: Tensor, targets: Tensor, scores: Tensor, samples: Samples) -> Stats:
    return {
        "value_error": (values - targets).abs().mean().item(),
        "value_mean": values.mean().item(),
        "value_std": values.std(correction=0).item(),
        "return_mean": targets.mean().item(),
        "return_std": targets.std(correction=0).item(),
        "score_mean": scores.mean().item(),
        "score_std": scores.std(correction=0).item(),
        "length": samples.mask.sum().item() / len(samples),
        "prompt_length": sum(len(s.prompt_ids) for s in samples) / len(samples),
    }
