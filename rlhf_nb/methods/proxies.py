"""Small reward models, fitted side by side: each is a weighted sum of a reply's features."""

from collections.abc import Iterable, Iterator

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from rlhf_nb.maths import length_aware_loss
from rlhf_nb.methods import Formula, Optimiser, Stats


class Proxies(nn.Module):
    """With `length_control`, each also learns what its labeller pays for a word, and drops that."""

    def __init__(self, count: int, features: int, *, length_control: bool = False) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.zeros(features, count))
        self.per_word = nn.Parameter(torch.zeros(count), requires_grad=length_control)

    def forward(self, features: Float[Tensor, "... feature"]) -> Float[Tensor, "... proxy"]:
        return features @ self.weights


def fit_proxies(
    proxies: Proxies,
    features: Float[Tensor, "reply feature"],
    words: Float[Tensor, " reply"],
    batches: Iterable[list[Int[Tensor, "side proxy"]]],
    optimiser: Optimiser,
    *,
    shrink: float,
    loss: Formula = length_aware_loss,
) -> Iterator[Stats]:
    """One update per batch of labels. Each names every proxy's chosen and rejected reply."""

    def loss_of(labels: list[Tensor]) -> Tensor:
        better, worse = torch.stack(labels, dim=1).to(features.device)
        scores = proxies(features)
        chosen, rejected = scores.gather(0, better).flatten(), scores.gather(0, worse).flatten()
        for_length = ((words[better] - words[worse]) * proxies.per_word).flatten()
        return loss(chosen, rejected, for_length) + shrink * proxies.weights.square().sum(0).mean()

    for labels in batches:
        yield optimiser.update(labels, loss_of)
