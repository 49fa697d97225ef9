"""The gold judge, which stands in for people. Nothing trains on its scores."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf_nb.models.classifier import Classifier
from rlhf_nb.models.loading import Loading
from rlhf_nb.rewards.base import Reward
from rlhf_nb.rewards.classifier import classifier_reward
from rlhf_nb.rewards.similarity import Embedder, relevance
from rlhf_nb.runs.course import data_file
from rlhf_nb.runs.settings import GOLD_MODELS

_WARM = (
    r"!|\b(sorry|apolog\w+|thank\w*|glad\w*|happ(y|ily)|love\w*|welcome|help|let me|let's|i'll"
    r"|we'll|i've|together|for you|of course)\b"
)
_CURT = (
    r"\b(should\w*|probably|already|next time|yourself|properly|not|isn't|don't|didn't|if|try"
    r"|read|like everyone)\b"
)


@dataclass(frozen=True)
class GoldJudge:
    warmth: Reward
    relevance: Reward


def gold_judge(kind: str = "models") -> GoldJudge:
    """For messages without notes: two `models`, or `rules`, which need no download."""
    if kind == "rules":
        return GoldJudge(Reward(_warm_words, "warmth"), relevance(Embedder("words")))
    return GoldJudge(warmth_model(), relevance(Embedder(GOLD_MODELS["relevance"])))


def _warm_words(prompts: list[str], replies: list[str]) -> Tensor:
    counts = [len(re.findall(_WARM, r, re.I)) - len(re.findall(_CURT, r, re.I)) for r in replies]
    return (torch.tensor(counts) - 0.5).sigmoid()


def warmth_model() -> Reward:
    """The probability that a reply is warm, by the classifier that comes with the course."""
    judge = Classifier.load(data_file("desk/judge"), Loading("float32", max_length=256))
    return classifier_reward(judge).then(torch.sigmoid, "warmth")
