"""A trained reward model as a reward."""

from torch import Tensor

from rlhf_nb.models.classifier import Classifier
from rlhf_nb.rewards.base import Reward


def classifier_reward(model: Classifier, name: str = "reward model") -> Reward:
    def score(prompts: list[str], replies: list[str]) -> Tensor:
        texts = zip(prompts, replies, strict=True)
        return model.score_ids([model.encode(prompt, [reply])[0][0] for prompt, reply in texts])

    return Reward(score, name)
