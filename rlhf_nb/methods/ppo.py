"""Proximal policy optimisation against a reward, held near a reference by a KL penalty."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from statistics import fmean

import torch
from torch import Tensor

from rlhf_nb import maths
from rlhf_nb.errors import InputError
from rlhf_nb.maths import KLController, ScoreScaler, masked_mean, whiten
from rlhf_nb.methods import Formula, Stats
from rlhf_nb.models.actor_critic import ActorCritic
from rlhf_nb.models.samples import Samples, Sampling
from rlhf_nb.records import Row
from rlhf_nb.rewards import Reward
from rlhf_nb.runs import processes
from rlhf_nb.runs.optimiser import Optimiser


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
    c, temperature, monitor = config, config.sampling.temperature, _Monitor()
    for rows in batches:
        samples = agent.sample(rows, c.sampling, c.samples_per_prompt)
        mask, scores = samples.mask, reward.of(samples)
        with torch.no_grad():
            old_logprobs, old_values = agent.evaluate(samples, temperature)
            ref_logprobs = agent.reference.logprobs(samples, temperature)
        rewards = shape(
            _scaled(scores, samples, c), old_logprobs, ref_logprobs, mask, beta=c.kl.beta
        )
        advantages = estimate(rewards, old_values, mask, gamma=c.gamma, lam=c.lam)
        returns = advantages + old_values

        for _ in range(c.epochs):
            for minibatch in torch.randperm(len(samples)).split(c.minibatch_size or len(samples)):
                whitened = whiten(advantages[minibatch], mask[minibatch])
                for part, share in optimiser.micro_batches(mask[minibatch].sum(dim=1)):
                    logprobs, values = agent.evaluate(samples[minibatch[part]], temperature)
                    width = slice(logprobs.shape[1])  # this part's longest reply
                    at = minibatch[part], width
                    actor = policy_loss(
                        logprobs, old_logprobs[at], whitened[part, width], mask[at], clip=c.clip
                    )
                    critic = maths.clipped_value_loss(
                        values, old_values[at], returns[at], mask[at], clip=c.value_clip
                    )
                    optimiser.backward(share * (actor + c.value_weight * critic))
                    monitor.update(
                        actor,
                        critic,
                        logprobs - old_logprobs[at],
                        values - old_values[at],
                        mask[at],
                        c,
                    )
                optimiser.step()

        stats = monitor.round(
            agent, samples, scores, old_logprobs, ref_logprobs, old_values, advantages
        )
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


class _Monitor:
    """The numbers that tell a healthy run from a sick one. Training does not depend on it."""

    def __init__(self) -> None:
        self.updates: list[dict[str, float]] = []
        self.negative_rounds = 0

    @torch.no_grad()
    def update(
        self,
        actor: Tensor,
        critic: Tensor,
        log_ratio: Tensor,
        moved: Tensor,
        mask: Tensor,
        c: PPOConfig,
    ) -> None:
        numbers = {
            "loss": actor + c.value_weight * critic,
            "policy_loss": actor,
            "value_loss": critic,
            "ratio": masked_mean(log_ratio.exp(), mask),
            "clip_fraction": masked_mean((log_ratio.expm1().abs() > c.clip).float(), mask),
            "value_clip_fraction": masked_mean((moved.abs() > c.value_clip).float(), mask),
        }
        self.updates.append({name: value.item() for name, value in numbers.items()})

    def round(
        self,
        agent: ActorCritic,
        samples: Samples,
        scores: Tensor,
        logprobs: Tensor,
        ref_logprobs: Tensor,
        values: Tensor,
        advantages: Tensor,
    ) -> Stats:
        mask, log_ratio = samples.mask, logprobs - ref_logprobs
        returns = (advantages + values)[mask]
        kl = maths.sequence_logprobs(log_ratio, mask).mean().item()
        self.negative_rounds = self.negative_rounds + 1 if kl < -0.1 else 0
        if self.negative_rounds == 3:
            warnings.warn(
                "The KL stays negative: the distribution sampled is not the one scored.",
                stacklevel=2,
            )
        stats: Stats = {name: fmean(u[name] for u in self.updates) for name in self.updates[0]}
        self.updates.clear()
        spread = returns.var(correction=0).item()
        shown = [
            {
                "prompt": samples.prompts[i],
                "reply": sample.reply,
                "reward": scores[i].item(),
                "tokens": agent.pieces(sample.reply_ids),
                "kl": log_ratio[i][mask[i]].tolist(),
                "value": values[i][mask[i]].tolist(),
                "advantage": advantages[i][mask[i]].tolist(),
            }
            for i in range(0, len(samples), max(1, len(samples) // 4))
            for sample in [samples[i]]
        ]
        return stats | {
            "reward": scores.mean().item(),
            "reward_std": scores.std(correction=0).item(),
            "kl": maths.kl_estimate(logprobs, ref_logprobs, mask).mean().item(),
            "log_ratio": kl,
            "value_mean": values[mask].mean().item(),
            "value_std": values[mask].std(correction=0).item(),
            "return_mean": returns.mean().item(),
            "return_std": spread**0.5,
            "explained_variance": 1 - advantages[mask].var(correction=0).item() / spread
            if spread
            else 0.0,
            "length": mask.sum().item() / len(samples),
            "unfinished": 1 - samples.finished.float().mean().item(),
            "details": {"samples": shown},
        }
