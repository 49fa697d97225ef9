"""What a loop trains on: samples with their tensors, which are sliced together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Self

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from rlhf_nb.maths import KLController, ScoreScaler
from rlhf_nb.models import Sample, Samples
from rlhf_nb.runs import processes


@dataclass
class Batch:
    """A subclass adds tensors over (batch) or (batch, time). `batch[rows]` is a smaller batch."""

    samples: Samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        samples = self.samples[rows]
        spare = self.mask.shape[1] - samples.mask.shape[1]  # columns that now hold only padding
        tensors = {
            name: value[rows] if value.dim() == 1 else value[rows, : value.shape[1] - spare]
            for name, value in vars(self).items()
            if isinstance(value, Tensor)
        }
        return replace(self, samples=samples, **tensors)

    @property
    def mask(self) -> Bool[Tensor, "batch time"]:
        return self.samples.mask

    def minibatches(self, size: int | None, epochs: int, together: int = 1) -> Iterator[Self]:
        """Every sample once in each epoch, shuffled in runs of `together` neighbours."""
        runs = torch.arange(len(self)).view(-1, together)
        for _ in range(epochs):
            order = runs[torch.randperm(len(runs))].flatten()
            yield from (self[rows] for rows in order.split(size or len(self)))


@dataclass
class Rollout(Batch):
    """PPO's batch. `logprobs` and `values` are as they were when the replies were drawn."""

    logprobs: Float[Tensor, "batch time"]
    values: Float[Tensor, "batch time"]
    advantages: Float[Tensor, "batch time"]
    returns: Float[Tensor, "batch time"]


@dataclass
class Groups(Batch):
    """GRPO's batch: each prompt's replies, side by side."""

    advantages: Float[Tensor, " batch"]
    logprobs: Float[Tensor, "batch time"]
    ref_logprobs: Float[Tensor, "batch time"]

    def without_silent(self, scores: Float[Tensor, "prompt sample"]) -> Self:
        """Leave out groups that score alike and so have no advantage, but for rounding.

        Adam scales any gradient up to a full step, even one made of rounding errors.
        """
        alike = (scores.amax(dim=1) == scores.amin(dim=1)).repeat_interleave(scores.shape[1])
        pushes = self.advantages.abs() > 0.1 * scores.flatten().abs()  # as with no baseline
        return self[(~alike | pushes).nonzero()[:, 0]]


@dataclass
class Scored(Batch):
    """VAS's batch. It has a state before each token, and one more after the last."""

    scores: Float[Tensor, " batch"]
    values: Float[Tensor, "batch time+1"] | None = None  # before any update on this batch

    def old_values(self, now: Float[Tensor, "batch time+1"]) -> Float[Tensor, "batch time"]:
        """V before each token, as it was before this batch. Until the first update, that is now."""
        return (now.detach() if self.values is None else self.values)[:, :-1]

    def ending_in_score(self, targets: Tensor) -> Float[Tensor, "batch time+1"]:
        after_last = self.mask.sum(dim=1, keepdim=True)
        return F.pad(targets, (0, 1)).scatter(1, after_last, self.scores[:, None])

    @property
    def states(self) -> Bool[Tensor, "batch time+1"]:
        """Those that count in the loss. A row's `response_mask`, of 0s and 1s, leaves some out."""
        masks = []
        for sample in self.samples:
            given = list(sample.row.get("response_mask") or [])[: len(sample.reply_ids)]
            masks.append(given + [1] * (len(sample.reply_ids) + 1 - len(given)))
        return self.samples.pad(masks, torch.bool)


@dataclass
class Pairs:
    """DPO's batch: which of the samples is preferred to which."""

    samples: Samples
    chosen: Int[Tensor, " pair"]
    rejected: Int[Tensor, " pair"]

    def __len__(self) -> int:
        return len(self.chosen)

    def __getitem__(self, rows: slice | Tensor) -> "Pairs":
        return Pairs(self.samples, self.chosen[rows], self.rejected[rows])

    @property
    def both(self) -> Samples:
        """The chosen replies, and then the rejected ones."""
        return self.samples[torch.cat([self.chosen, self.rejected])]

    def without_ties(self) -> "Pairs":
        """Two replies that read the same are a tie, even if a noisy annotator scores them apart."""
        sides = zip(self.samples[self.chosen], self.samples[self.rejected], strict=True)
        return self[torch.tensor([a.reply != b.reply for a, b in sides], dtype=torch.bool)]


@dataclass(frozen=True)
class FixedPair:
    """Offline DPO's row: two written replies, and the reference's log-probability of each."""

    chosen: Sample
    rejected: Sample
    ref_chosen: float
    ref_rejected: float


def sides_of(pairs: Sequence[FixedPair], device: torch.device) -> tuple[Samples, Tensor]:
    """The chosen replies and then the rejected ones, with the reference's log-probabilities."""
    samples = [pair.chosen for pair in pairs] + [pair.rejected for pair in pairs]
    known = [pair.ref_chosen for pair in pairs] + [pair.ref_rejected for pair in pairs]
    return Samples(samples, device), torch.tensor(known, device=device)


def rescaled(scores: Tensor, scaler: ScoreScaler) -> Tensor:
    """The scores through the scaler, which first learns from those of every process."""
    scaler.update([score for part in processes.gather(scores.tolist()) for score in part])
    return scaler(scores)


def adapt(controller: KLController, kl: float, replies: int) -> None:
    """Move β by the KL of every process, so that all keep the same one."""
    controller.update(fmean(processes.gather(kl)), replies * processes.count())
