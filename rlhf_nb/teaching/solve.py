"""The package's own training loops, run on the small world with tables for models."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import repeat
from typing import Any, cast

import torch
from torch import Tensor, nn

from rlhf_nb.maths import KLController, dpo_loss, rloo_advantages, world
from rlhf_nb.maths.exact import preference_probability
from rlhf_nb.methods import Formula, Stats
from rlhf_nb.methods.best_of_n import best_of_n
from rlhf_nb.methods.grpo import GRPOConfig, grpo
from rlhf_nb.methods.oaif import oaif
from rlhf_nb.methods.ppo import PPOConfig, ppo
from rlhf_nb.methods.vas import VASConfig, vas
from rlhf_nb.models import Sampling
from rlhf_nb.teaching._tables import (
    REWARD,
    ROW,
    SAMPLES,
    SCORES,
    Agent,
    ListingPolicy,
    LoneOptimiser,
    Policy,
    Values,
    draw_replies,
)


@dataclass
class Training:
    path: list[Tensor]  # log π of every reply: at the start, and after each step
    history: list[Stats]

    @property
    def logprobs(self) -> Tensor:
        return self.path[-1]


def train_ppo(beta: float, steps: int = 120, batch_size: int = 512) -> Training:
    """PPO with a fixed β, γ = 1, and rewards neither scaled nor clipped."""
    agent = Agent()
    config = PPOConfig(Sampling(), KLController(beta), samples_per_prompt=batch_size, epochs=2)
    optimiser = _optimiser(agent, 0.1, steps * config.epochs)
    loop = ppo(cast(Any, agent), REWARD, repeat([ROW], steps), optimiser, config)
    return _follow(agent, loop)


def train_groups(
    beta: float,
    advantage: Formula = rloo_advantages,
    *,
    kl_in_score: bool = True,
    divide_by_length: bool = False,
    steps: int = 120,
    groups: int = 16,
) -> Training:
    """Lesson 07's loop, with groups of 8. As it stands, RLOO."""
    policy = Policy()
    config = GRPOConfig(Sampling(), 8, divide_by_length, beta, kl_in_score)
    models, batches = cast(Any, (policy, Policy())), repeat([ROW] * groups, steps)
    optimiser = _optimiser(policy, 0.1, steps)
    loop = grpo(models[0], models[1], REWARD, batches, optimiser, config, advantage=advantage)
    return _follow(policy, loop)


def train_dpo(
    beta: float, steps: int = 150, preference: Formula = preference_probability
) -> Training:
    """DPO on every ordered pair of replies, weighted by the chance that the first is preferred."""
    first, second = (~torch.eye(len(world.REPLIES), dtype=torch.bool)).nonzero().T
    chance = preference(world.REWARDS[first], world.REWARDS[second])

    def weighted_loss(*logprobs: Tensor, beta: float) -> Tensor:
        each_pair = torch.vmap(dpo_loss)(*logprobs, beta=beta)
        return (chance * each_pair).sum() / chance.sum()

    policy = ListingPolicy()
    loop = oaif(
        cast(Any, policy),
        cast(Any, Policy()),
        REWARD,
        repeat([ROW], steps),
        _optimiser(policy, 0.2, steps),
        Sampling(),
        samples_per_prompt=len(world.REPLIES),
        beta=beta,
        pair=lambda scores: (first, second),
        loss=weighted_loss,
    )
    return _follow(policy, loop)


def train_values(steps: int = 120, batch_size: int = 256) -> Tensor:
    """VAS's training: the value of each node, learnt from scored replies of the reference."""
    model = Values()
    drawn = (draw_replies(world.REFERENCE, batch_size).tolist() for _ in range(steps))
    batches = ([(SAMPLES[i], SCORES[world.REPLIES[i]]) for i in ids] for ids in drawn)
    for _ in vas(cast(Any, model), batches, _optimiser(model, 0.2, steps), VASConfig()):
        pass
    return model.table.detach()


def sample_best_of_n(n: int, trials: int = 20_000) -> Tensor:
    """The log of how often each reply wins, when the best of n from the reference is kept."""
    replies = draw_replies(world.REFERENCE, trials * n)
    winners = replies[best_of_n(world.REWARDS[replies], n)]
    share = winners.bincount(minlength=len(world.REPLIES)) / trials
    return share.clamp(min=1e-30).log()  # finite, so that a reply that never won adds 0 to a KL


def _optimiser(model: nn.Module, rate: float, updates: int) -> LoneOptimiser:
    """The rate falls to 0. PPO whitens its advantages, so its steps never shrink by themselves."""
    return LoneOptimiser(
        model, rate, final_learning_rate=0.0, schedule_steps=updates, adam_betas=(0.9, 0.95)
    )


def _follow(policy: Policy, loop: Iterable[Stats]) -> Training:
    training = Training([world.reply_logprobs(policy.logits.detach())], [])
    for step, stats in enumerate(loop, start=1):
        training.path.append(world.reply_logprobs(policy.logits.detach()))
        training.history.append({"step": step} | {k: v for k, v in stats.items() if k != "details"})
    return training
