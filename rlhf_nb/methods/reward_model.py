"""Training a reward model on preference pairs."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

from torch import Tensor

from rlhf_nb.errors import InputError
from rlhf_nb.maths import bradley_terry_loss
from rlhf_nb.methods import Formula, Optimiser, Stats
from rlhf_nb.models import Classifier
from rlhf_nb.models.linear import LinearReward
from rlhf_nb.records import Row


def reward_modelling(
    model: Classifier | LinearReward,
    batches: Iterable[list[Row]],
    optimiser: Optimiser,
    *,
    loss: Formula = bradley_terry_loss,
) -> Iterator[Stats]:
    """One update per batch of pairs from `encode_pairs`: score both sides, and widen the gap."""
    right: list[bool] = []

    def loss_of(pairs: list[Row]) -> Tensor:
        sides = [pair["chosen_ids"] for pair in pairs] + [pair["rejected_ids"] for pair in pairs]
        chosen, rejected = model.score_ids(sides).chunk(2)
        right.extend((chosen > rejected).tolist())
        return loss(chosen, rejected)

    for pairs in batches:
        right.clear()
        yield optimiser.update(pairs, loss_of) | {"accuracy": fmean(right)}


def encode_pairs(model: Classifier | LinearReward, rows: Sequence[Row]) -> list[Row]:
    """The ids of each pair, except those whose sides read the same, which teach nothing."""
    encoded = (model.encode(row["prompt"], [row["chosen"], row["rejected"]])[0] for row in rows)
    pairs = [{"chosen_ids": a, "rejected_ids": b} for a, b in encoded if a != b]
    if not pairs:
        raise InputError("No pair has two sides that differ within max_length.")
    return pairs
