"""The numbers that tell a healthy run from a sick one. Training does not depend on them."""

import math
import warnings
from statistics import fmean

import torch
from torch import Tensor

from rlhf_nb.maths import kl_estimate, masked_mean, sequence_logprobs
from rlhf_nb.methods import Stats
from rlhf_nb.models.actor_critic import ActorCritic
from rlhf_nb.models.samples import Samples


class PPOMonitor:
    """`update` sees each micro-batch, and `round` sums up a round."""

    def __init__(self, agent: ActorCritic, clip: float, value_clip: float, weight: float) -> None:
        self.agent, self.clip, self.value_clip, self.weight = agent, clip, value_clip, weight
        self.updates: list[dict[str, float]] = []
        self.tokens: list[float] = []
        self.negative_rounds = 0

    @torch.no_grad()
    def update(
        self, actor: Tensor, critic: Tensor, log_ratio: Tensor, moved: Tensor, mask: Tensor
    ) -> None:
        numbers = {
            "loss": actor + self.weight * critic,
            "policy_loss": actor,
            "value_loss": critic,
            "ratio": masked_mean(log_ratio.exp(), mask),
            "clip_fraction": masked_mean((log_ratio.expm1().abs() > self.clip).float(), mask),
            "value_clip_fraction": masked_mean((moved.abs() > self.value_clip).float(), mask),
        }
        self.updates.append({name: value.item() for name, value in numbers.items()})
        self.tokens.append(mask.sum().item())

    def round(
        self,
        samples: Samples,
        scores: Tensor,
        logprobs: Tensor,
        ref_logprobs: Tensor,
        values: Tensor,
        advantages: Tensor,
    ) -> Stats:
        mask, log_ratio = samples.mask, logprobs - ref_logprobs
        returns = (advantages + values)[mask]
        kl = sequence_logprobs(log_ratio, mask).mean().item()
        self.negative_rounds = self.negative_rounds + 1 if kl < -0.1 else 0
        if self.negative_rounds == 3:
            warnings.warn(
                "The KL stays negative: the distribution sampled is not the one scored.",
                stacklevel=2,
            )
        stats: Stats = {
            name: fmean([update[name] for update in self.updates], self.tokens)
            for name in self.updates[0]
        }
        self.updates, self.tokens = [], []
        spread, unexplained = (x.var(correction=0).item() for x in (returns, advantages[mask]))
        shown = [
            {
                "prompt": samples[i].row["prompt"],
                "reply": samples[i].reply,
                "reward": scores[i].item(),
                "tokens": self.agent.pieces(samples[i].reply_ids),
                "kl": log_ratio[i][mask[i]].tolist(),
                "value": values[i][mask[i]].tolist(),
                "advantage": advantages[i][mask[i]].tolist(),
            }
            for i in range(0, len(samples), max(1, len(samples) // 4))
        ]
        return stats | {
            "reward": scores.mean().item(),
            "reward_std": scores.std(correction=0).item(),
            "kl": kl_estimate(logprobs, ref_logprobs, mask).mean().item(),
            "log_ratio": kl,
            "value_mean": values[mask].mean().item(),
            "value_std": values[mask].std(correction=0).item(),
            "return_mean": returns.mean().item(),
            "return_std": spread**0.5,
            "explained_variance": 1 - unexplained / spread if spread else 0.0,
            "length": mask.sum().item() / len(samples),
            "unfinished": 1 - samples.finished.float().mean().item(),
            "details": {"samples": shown},
        }


def vas_stats(seen: list[tuple[Tensor, Tensor]], scores: Tensor, samples: Samples) -> Stats:
    """`seen` holds each micro-batch's values and targets."""
    values, targets = (torch.cat(side) for side in zip(*seen, strict=True))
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


def oaif_stats(
    samples: Samples, scores: Tensor, best: Tensor, worst: Tensor, seen: list[Tensor]
) -> Stats:
    """With no pair at all, the step reports the loss of a tie: log 2."""
    table = torch.cat(seen, dim=1) if seen else torch.tensor([[0.0]] * 4 + [[math.log(2)]])
    names = ("chosen_logprob", "rejected_logprob", "chosen_reward", "rejected_reward", "loss")
    n = scores.shape[1]
    pairs = {b // n: (b % n, w % n) for b, w in zip(best.tolist(), worst.tolist(), strict=True)}
    groups = [
        {
            "prompt": samples[i * n].row["prompt"],
            "replies": samples.replies[i * n : (i + 1) * n],
            "rewards": scores[i].tolist(),
            "chosen": pairs[i][0] if i in pairs else None,
            "rejected": pairs[i][1] if i in pairs else None,
        }
        for i in range(min(len(scores), 3))
    ]
    return dict(zip(names, table.mean(dim=1).tolist(), strict=True)) | {
        "margin": (table[2] - table[3]).mean().item(),
        "accuracy": (table[2] > table[3]).float().mean().item(),
        "reward": scores.mean().item(),
        "ties": len(scores) - len(best),
        "details": {"groups": groups},
    }
