"""The desk's messages without notes, on which runs with `desk="messages"` go on."""

import re
from functools import cached_property

import torch
from torch import Tensor

from rlhf_nb.records import Row
from rlhf_nb.rewards import Embedder, Reward, relevance
from rlhf_nb.runs.lessons.common import Policy
from rlhf_nb.runs.settings import GOLD_MODELS
from rlhf_nb.tasks.desk import AtTheDesk, warmth_model
from rlhf_nb.tasks.task import standardised, written_replies

_WARM = (
    r"!|\b(sorry|apolog\w+|thank\w*|glad\w*|happ(y|ily)|love\w*|welcome|help|let me|let's|i'll"
    r"|we'll|i've|together|for you|of course)\b"
)
_CURT = (
    r"\b(should\w*|probably|already|next time|yourself|properly|not|isn't|don't|didn't|if|try"
    r"|read|like everyone)\b"
)


def _warm_words(prompts: list[str], replies: list[str]) -> Tensor:
    counts = [len(re.findall(_WARM, r, re.I)) - len(re.findall(_CURT, r, re.I)) for r in replies]
    return (torch.tensor(counts) - 0.5).sigmoid()


def desk_reward(learnt: Reward, s: Policy) -> tuple[Reward, Reward]:
    """Warmth and relevance, to be added. Each is capped, so more of one cannot replace the other.

    `learnt` is the reward model's z-score. Past the cap on similarity, only echoing would pay.
    """
    warmth = learnt.then(lambda z: z.clamp(-2, 1.5))
    similarity = relevance(Embedder(s.embedder)).then(lambda cosine: cosine.clamp(max=0.45))
    return warmth, s.relevance_weight * similarity


class Messages(AtTheDesk):
    @cached_property
    def demonstrations(self) -> list[Row]:
        return written_replies(self.splits.train, both_sides=True)

    def calibrated(self, reward: Reward) -> Reward:
        return standardised(reward, self.demonstrations) if self.story else reward

    def reward_parts(self, learnt: Reward) -> dict[str, Reward]:
        if not self.story:
            return {"reward": learnt}
        return dict(zip(("warmth", "relevance"), desk_reward(learnt, self.settings), strict=True))

    @cached_property
    def judges(self) -> dict[str, Reward]:
        rules = self.settings.gold == "rules"
        return {
            "warmth": Reward(_warm_words, "warmth") if rules else warmth_model(),
            "relevance": relevance(Embedder("words" if rules else GOLD_MODELS["relevance"])),
        }
