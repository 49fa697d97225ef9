"""How far a policy has moved from its reference, and how to hold it there."""

import math
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor


def kl_estimate(
    logprobs: Float[Tensor, "batch time"],
    ref_logprobs: Float[Tensor, "batch time"],
    mask: Bool[Tensor, "batch time"],
) -> Float[Tensor, " batch"]:
    """KL(π ‖ π_ref) of each reply drawn from π: Σ_t e^(-x) - 1 + x, with x = log π - log π_ref.

    Σ_t x has the same expectation, but single replies can make it negative (Schulman, 2020).
    """
    x = (logprobs - ref_logprobs).where(mask, 0.0)
    return (torch.expm1(-x) + x).sum(dim=-1)


def best_of_n_kl_bound(n: int) -> float:
    """log n - (n - 1) / n, an upper bound on the KL of best-of-n (Beirami et al., 2024)."""
    return math.log(n) - (n - 1) / n


@dataclass
class KLController:
    """Raises β while the KL is above its target and lowers it while below (Ziegler et al., 2019).

        β ← β (1 + clip(KL / target - 1, ±0.2) n / horizon)

    n counts rollouts, so β can move by about a fifth per `horizon` of them: a short run needs a
    short horizon. With no target, β is fixed.
    """

    beta: float
    target: float | None = None
    horizon: int = 10_000

    def update(self, kl: float, n: int) -> None:
        if self.target is not None:
            error = min(max(kl / self.target - 1, -0.2), 0.2)
            # Many rollouts against a short horizon must not push β through zero.
            self.beta *= max(1 + error * n / self.horizon, 0.1)

    def state_dict(self) -> dict[str, float]:
        return {"beta": self.beta}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.beta = state["beta"]
