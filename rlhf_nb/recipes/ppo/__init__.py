"""Lesson 03: PPO."""

from typing import Self

from pydantic import model_validator

from rlhf_nb.recipes.generating import Policy
from rlhf_nb.recipes.lesson import Lesson
from rlhf_nb.settings import (
    Count,
    Evaluating,
    Name,
    Positive,
    Values,
    Weight,
    Whole,
    refuse,
    without,
)


class PPO(Policy, Evaluating):
    beta: Weight = 0.05
    """The KL weight at the start."""
    kl_target: Positive | None = None
    """The KL per reply that the controller steers to. Unset, `beta` is fixed."""
    kl_horizon: Count = 10_000
    """The rollouts over which the controller can move `beta` by a fifth."""
    clip: Positive = 0.2
    """ε of the policy loss."""
    value_clip: Positive = 0.2
    """ε of the value loss."""
    value_weight: Weight = 1.0
    """The value loss's weight."""
    whole_groups: bool = False
    """Shuffle a prompt's replies into minibatches together, so that the prompt is read once."""
    top_blocks: Count = 4
    """The blocks that train, where `lora_rank` is 0."""
    delta: bool = True
    """Subtract the score of the data's own answer, where it has one."""
    centre: bool = True
    """Subtract each prompt's mean score, where it has several samples."""
    hack_steps: Whole = 8
    """Rounds of the hacking demonstration."""
    kl_alone: bool = False
    """Repeat the demonstration with the KL term, and nothing else repaired."""
    reward_base: Name | None = None
    """With no reward given, train a reward model from this one on the pairs in `data`."""
    score_on_main: bool = False
    """With several processes, load the reward on the first only."""

    @property
    def names_a_reward(self) -> bool:
        return super().names_a_reward or bool(self.reward_base)

    @classmethod
    def adjusted(cls, defaults: Values, given: Values) -> Values:
        """With no KL term there is nothing for the controller to do."""
        return without(super().adjusted(defaults, given), "kl_target" * (given.get("beta") == 0))

    @model_validator(mode="after")
    def _suit_ppo(self) -> Self:
        refuse(
            self.top_k or self.top_p < 1,
            "PPO must score the distribution that it samples: leave top_k at 0 and top_p at 1.",
        )
        refuse(
            self.kl_target and not self.beta,
            'kl_target cannot act while beta is 0. Set kl_target to "null".',
        )
        return self


LESSON = Lesson(
    "03_bloom_ppo.ipynb",
    PPO,
    needs=("relabel",),
    main="ppo",
    offers="PPO's policies",
    policies={"hacked": "PPO, hacked", "kl_alone": "PPO, KL alone", "ppo": "PPO"},
)
