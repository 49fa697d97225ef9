"""Proximal policy optimisation against a reward, held near a reference by a KL penalty."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from statistics import fmean

import torch
from torch import Tensor

from rlhf_nb import maths
from rlhf_nb.errors import InputError
from rlhf_nb.maths import KLController, ScoreScaler, clipped_value_loss, whiten
from rlhf_nb.methods import Formula, Stats
from rlhf_nb.methods._stats import PPOMonitor
from rlhf_nb.models.actor_critic import ActorCritic
from rlhf_nb.models.samples import Samples, Sampling
from rlhf_nb.records import Row
from rlhf_nb.rewards import Reward
from rlhf_nb.runs import processes
from rlhf_nb.runs.training.optimiser import Optimiser


@dataclass
class PPOConfig:
    """The settings of the same names, with the two parts that adapt as training goes."""

    sampling: Sampling
    kl: KLController
    scaler: ScoreScaler = field(default_factory=ScoreScaler)
    samples_per_prompt: int = 1
    centre: bool = False
    unfinished_penalty: float = 0.0
    epochs: int = 4
    minibatch_size: int | None = None
    gamma: float = 1.0
    lam: float = 0.95
    clip: float = 0.2
    value_clip: float = 0.2
    value_weight: float = 1.0

    def __post_init__(self) -> None:
        if self.sampling.top_k or self.sampling.top_p < 1 or not self.sampling.temperature:
            raise InputError(
                "PPO must score the distribution that it samples: no top_k, top_p or greedy."
            )


def ppo(
    agent: ActorCritic,
    reward: Reward,
    batches: Iterable[list[Row]],
    optimiser: Optimiser,
    config: PPOConfig,
    *,
    shape: Formula = maths.kl_shaped_rewards,
    estimate: Formula = maths.gae,
    policy_loss: Formula = maths.clipped_policy_loss,
) -> Iterator[Stats]:
    """One round per batch of prompts: sample, score, assign credit, update."""
    c, temperature = config, config.sampling.temperature
    monitor = PPOMonitor(agent, c.clip, c.value_clip, c.value_weight)
    for rows in batches:
        samples = agent.sample(rows, c.sampling, c.samples_per_prompt)
        mask, scores = samples.mask, reward.of(samples)
        with torch.no_grad():
            old_logp, old_v = agent.evaluate(samples, temperature)
            ref_logp = agent.reference.logprobs(samples, temperature)
        rewards = shape(_scaled(scores, samples, c), old_logp, ref_logp, mask, beta=c.kl.beta)
        advantages = estimate(rewards, old_v, mask, gamma=c.gamma, lam=c.lam)
        returns = advantages + old_v

        for _ in range(c.epochs):
            for minibatch in torch.randperm(len(samples)).split(c.minibatch_size or len(samples)):
                whitened = whiten(advantages[minibatch], mask[minibatch])
                for part, share in optimiser.micro_batches(mask[minibatch].sum(dim=1)):
                    logp, v = agent.evaluate(samples[minibatch[part]], temperature)
                    width = slice(logp.shape[1])  # this part's longest reply
                    at, credit = (minibatch[part], width), whitened[part, width]
                    actor = policy_loss(logp, old_logp[at], credit, mask[at], clip=c.clip)
                    critic = clipped_value_loss(
                        v, old_v[at], returns[at], mask[at], clip=c.value_clip
                    )
                    optimiser.backward(share * (actor + c.value_weight * critic))
                    monitor.update(actor, critic, logp - old_logp[at], v - old_v[at], mask[at])
                optimiser.step()

        stats = monitor.round(samples, scores, old_logp, ref_logp, old_v, advantages)
        stats |= {"beta": c.kl.beta, "learning_rate": optimiser.learning_rate}
        c.kl.update(fmean(processes.gather(stats["kl"])), len(samples) * processes.count())
        yield stats


def _scaled(scores: Tensor, samples: Samples, c: PPOConfig) -> Tensor:
    scores = scores - c.unfinished_penalty * ~samples.finished
    if c.centre and c.samples_per_prompt > 1:
        groups = scores.view(-1, c.samples_per_prompt)
        scores = (groups - groups.mean(dim=1, keepdim=True)).flatten()
    c.scaler.update([score for part in processes.gather(scores.tolist()) for score in part])
    return c.scaler(scores)
