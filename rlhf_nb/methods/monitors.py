"""The numbers that tell a healthy run from a sick one. Training does not depend on them."""

import math
import warnings
from statistics import fmean

import torch
from jaxtyping import Float
from torch import Tensor

from rlhf_nb.maths import kl_estimate, masked_mean, sequence_logprobs
from rlhf_nb.methods import Stats
from rlhf_nb.methods.batches import FixedPair, Groups, Pairs, Rollout, Scored, silent
from rlhf_nb.models import ActorCritic, Samples


def _moments(x: Tensor, mean: str, std: str) -> Stats:
    """Over the numbers that are known. If none is, the step reports neither."""
    x = x[~x.isnan()]
    return {mean: x.mean().item(), std: x.std(correction=0).item()} if len(x) else {}


def _listed(scores: Tensor) -> list[float | None]:
    return [None if math.isnan(score) else score for score in scores.tolist()]


def _group(samples: Samples, scores: Float[Tensor, "prompt sample"], i: int) -> Stats:
    """One prompt with its replies and their scores, for display."""
    group = samples[i * scores.shape[1] : (i + 1) * scores.shape[1]]
    return {"prompt": group.prompts[0], "replies": group.replies, "rewards": _listed(scores[i])}


class PPOMonitor:
    """`see` is shown each micro-batch, and `round` sums up a round."""

    def __init__(self, agent: ActorCritic, clip: float, value_clip: float, weight: float) -> None:
        self.agent, self.clip, self.value_clip, self.weight = agent, clip, value_clip, weight
        self.updates: list[dict[str, float]] = []
        self.tokens: list[float] = []
        self.negative_rounds = 0

    @torch.no_grad()
    def see(
        self, old: Rollout, logprobs: Tensor, values: Tensor, actor: Tensor, critic: Tensor
    ) -> None:
        log_ratio, moved, mask = logprobs - old.logprobs, values - old.values, old.mask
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

    def round(self, rollout: Rollout, scores: Tensor, ref_logprobs: Tensor) -> Stats:
        samples, values, mask = rollout.samples, rollout.values, rollout.mask
        log_ratio, taught = rollout.logprobs - ref_logprobs, mask & ~scores.isnan()[:, None]
        returns, advantages = rollout.returns[taught], rollout.advantages.where(taught, 0.0)
        kl = sequence_logprobs(log_ratio, mask).mean().item()
        self.negative_rounds = self.negative_rounds + 1 if kl < -0.1 else 0
        if self.negative_rounds == 3:
            warnings.warn(
                "The KL stays negative: the distribution sampled is not the one scored.",
                stacklevel=2,
            )
        stats: Stats = {"loss": 0.0}
        if self.updates:
            stats = {k: fmean([u[k] for u in self.updates], self.tokens) for k in self.updates[0]}
            spread, unexplained = (
                x.var(correction=0).item() for x in (returns, advantages[taught])
            )
            stats |= {"return_mean": returns.mean().item(), "return_std": spread**0.5}
            stats["explained_variance"] = 1 - unexplained / spread if spread else 0.0
        self.updates, self.tokens = [], []
        shown = [
            {
                "prompt": samples[i].row["prompt"],
                "reply": samples[i].reply,
                "reward": _listed(scores)[i],
                "tokens": self.agent.pieces(samples[i].reply_ids),
                "kl": log_ratio[i][mask[i]].tolist(),
                "value": values[i][mask[i]].tolist(),
                "advantage": advantages[i][mask[i]].tolist(),
            }
            for i in range(0, len(samples), max(1, len(samples) // 4))
        ]
        return stats | {
            **_moments(scores, "reward", "reward_std"),
            "kl": kl_estimate(rollout.logprobs, ref_logprobs, mask).mean().item(),
            "log_ratio": kl,
            **_moments(values[mask], "value_mean", "value_std"),
            "length": mask.sum().item() / len(samples),
            "unfinished": 1 - samples.finished.float().mean().item(),
            "details": {"samples": shown},
        }


class VASMonitor:
    def __init__(self) -> None:
        self.seen: list[Tensor] = []

    def see(self, part: Scored, values: Tensor, targets: Tensor) -> None:
        self.seen.append(torch.stack([values.detach(), targets])[:, part.states])

    def step(self, batch: Scored) -> Stats:
        (values, targets), self.seen = torch.cat(self.seen or [torch.zeros(2, 0)], dim=1), []
        return {
            **({"value_error": (values - targets).abs().mean().item()} if len(values) else {}),
            **_moments(values, "value_mean", "value_std"),
            **_moments(targets, "return_mean", "return_std"),
            **_moments(batch.scores, "score_mean", "score_std"),
            "length": batch.mask.sum().item() / len(batch),
            "unfinished": 1 - batch.samples.finished.float().mean().item(),
            "prompt_length": sum(len(s.prompt_ids) for s in batch.samples) / len(batch),
        }


class DPOMonitor:
    def __init__(self, beta: float) -> None:
        self.beta, self.seen = beta, list[Tensor]()

    def see(self, *logprobs: Tensor) -> None:
        """The policy's, of the chosen and the rejected replies, and then the reference's."""
        now, ref = torch.stack(logprobs).detach().chunk(2)
        self.seen.append(torch.cat([now, self.beta * (now - ref)]))

    def step(self, pairs: Pairs, scores: Float[Tensor, "prompt sample"]) -> Stats:
        """With no pair at all, the step reports the loss of a tie: log 2."""
        table, self.seen = torch.cat(self.seen or [torch.zeros(4, 1)], dim=1), []
        names = ("chosen_logprob", "rejected_logprob", "chosen_reward", "rejected_reward")
        n, sides = scores.shape[1], zip(pairs.chosen.tolist(), pairs.rejected.tolist(), strict=True)
        picked: dict[int, Stats] = {}
        for b, w in sides:  # a prompt may give several pairs
            group = picked.setdefault(b // n, {"chosen": b % n, "rejected": w % n})
            if w % n != group["rejected"]:
                group.setdefault("also_rejected", []).append(w % n)
        groups = [
            _group(pairs.samples, scores, i) | picked.get(i, {"chosen": None, "rejected": None})
            for i in range(min(len(scores), 3))
        ]
        return dict(zip(names, table.mean(dim=1).tolist(), strict=True)) | {
            **({} if len(pairs) else {"loss": math.log(2)}),
            "margin": (table[2] - table[3]).mean().item(),
            "accuracy": (table[2] > table[3]).float().mean().item(),
            **_moments(scores, "reward", "reward_std"),
            "unfinished": 1 - pairs.samples.finished.float().mean().item(),
            "ties": len(scores) - len(picked),
            "details": {"groups": groups},
        }


class OfflineMonitor:
    """A reply's `shift` is log π - log π_ref, before the update on its own batch."""

    def __init__(self, beta: float) -> None:
        self.beta, self.seen = beta, list[Tensor]()

    def see(self, logprobs: Tensor, ref_logprobs: Tensor) -> None:
        self.seen.append(torch.stack([logprobs, logprobs - ref_logprobs]).detach().view(2, 2, -1))

    def step(self, pairs: list[FixedPair]) -> Stats:
        (logprobs, shifts), self.seen = torch.cat(self.seen, dim=2), []
        groups = [
            {
                "prompt": pair.chosen.row["prompt"],
                "replies": [pair.chosen.reply, pair.rejected.reply],
                "rewards": (self.beta * shifts[:, i]).tolist(),
                "chosen": 0,
                "rejected": 1,
            }
            for i, pair in enumerate(pairs[:3])
        ]
        margins = self.beta * (shifts[0] - shifts[1])
        return {
            "chosen_logprob": logprobs[0].mean().item(),
            "rejected_logprob": logprobs[1].mean().item(),
            "chosen_shift": shifts[0].mean().item(),
            "rejected_shift": shifts[1].mean().item(),
            "margin": margins.mean().item(),
            "accuracy": (margins.sign().mean().item() + 1) / 2,
            "details": {"groups": groups},
        }


def group_stats(
    updates: list[Stats], groups: Groups, scores: Float[Tensor, "prompt sample"], kl: Tensor | None
) -> Stats:
    """One round of GRPO. `silent` is the share of groups whose replies all scored alike.

    `entropy` is the mean of -log π(reply), where the sampler recorded it.
    """
    samples, advantages = groups.samples, groups.advantages.view_as(scores)
    alike, recorded = silent(scores), [-sum(s.logprobs) for s in samples if s.logprobs]
    shown = [
        _group(samples, scores, i) | {"advantages": advantages[i].tolist()}
        for i in alike.int().argsort(stable=True)[:3].tolist()
    ]
    return updates[-1] | {
        "loss": fmean(update["loss"] for update in updates),
        **_moments(scores, "reward", "reward_std"),
        **({} if kl is None else {"kl": kl.mean().item()}),
        **({"entropy": fmean(recorded)} if recorded else {}),
        "silent": alike.float().mean().item(),
        "length": groups.mask.sum().item() / len(groups),
        "unfinished": 1 - samples.finished.float().mean().item(),
        "details": {"groups": shown},
    }
