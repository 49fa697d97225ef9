"""Value-augmented sampling, the training half. The decoding half is `models.value.Guide`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf_nb.maths import ScoreScaler, td_lambda_targets, value_loss
from rlhf_nb.methods import Formula, Stats
from rlhf_nb.methods._stats import vas_stats
from rlhf_nb.models.samples import Sample, Samples
from rlhf_nb.models.value import ValueModel
from rlhf_nb.runs import processes
from rlhf_nb.runs.training.optimiser import Optimiser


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
        scores = _scaled([score for _, score in batch], samples, c)
        size = c.minibatch_size or len(batch)
        minibatches = [m for _ in range(c.epochs) for m in torch.randperm(len(batch)).split(size)]
        # The targets stay fixed for the batch. With one update, its own forward pass gives them.
        with torch.no_grad():
            fixed = model.values(samples) if len(minibatches) > 1 else None

        for minibatch in minibatches:
            loss, seen = 0.0, []
            for part, share in optimiser.micro_batches(_trained(samples[minibatch]).sum(dim=1)):
                rows = minibatch[part]
                piece = samples[rows]
                mask, trained, values = piece.mask, _trained(piece), model.values(piece)
                old = values.detach() if fixed is None else fixed[rows, : values.shape[1]]
                targets = estimate(scores[rows], old[:, :-1], mask, gamma=c.gamma, lam=c.lam)
                # Decoding also values the state after the last token, so that is taught the score.
                after_last = mask.sum(dim=1, keepdim=True)
                targets = F.pad(targets, (0, 1)).scatter(1, after_last, scores[rows, None])
                loss += optimiser.backward(share * value_loss(values, targets, trained))
                seen.append((values.detach()[trained], targets[trained]))
            stats = vas_stats(seen, scores, samples)
            stats |= {"loss": sum(processes.gather(loss)), "learning_rate": optimiser.learning_rate}
            optimiser.step()
            yield stats


def _trained(samples: Samples) -> Tensor:
    """The states that count in the loss: one before each token, and one after the last.

    A row's `response_mask`, with a 0 or 1 for each reply token, leaves some of them out.
    """
    masks = []
    for sample in samples:
        given = list(sample.row.get("response_mask") or [])[: len(sample.reply_ids)]
        masks.append(given + [1] * (len(sample.reply_ids) + 1 - len(given)))
    return samples.pad(masks, torch.bool)


def _scaled(raw: list[float], samples: Samples, c: VASConfig) -> Tensor:
    scores = torch.tensor(raw, dtype=torch.float32, device=samples.device)
    scores = scores - c.unfinished_penalty * ~samples.finished
    c.scaler.update([score for part in processes.gather(scores.tolist()) for score in part])
    scores = c.scaler(scores)
    spread = scores.std(correction=0)
    return scores / spread if c.whiten_rewards and spread > 1e-6 else scores
