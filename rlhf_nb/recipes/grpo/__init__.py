"""Lesson 07: GRPO, on answers that a program checks."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rlhf_nb.recipes.generating import Generating
from rlhf_nb.recipes.lesson import Lesson
from rlhf_nb.settings import (
    Count,
    Evaluating,
    Name,
    Positive,
    Rehearsing,
    Values,
    Weight,
    Whole,
    refuse,
    without,
)


class GRPO(Generating, Rehearsing, Evaluating):
    leave_the_story = ("data", "reward", "reward_model")

    advantage: Literal["grpo", "rloo", "reinforce"] = "grpo"
    """The baseline: the group's mean, the mean of its other replies, or none."""
    divide_by_deviation: bool = True
    """With `grpo`, divide each group's advantages by its standard deviation."""
    divide_by_length: bool | None = None
    """Average a reply's loss over its tokens, in place of summing. By default only with `grpo`."""
    beta: Weight = 0
    """The KL weight. `grpo` adds the KL to the loss, and the others take it from the score."""
    clip: Positive = 0.2
    """ε of the policy loss. It acts only from the second epoch."""
    epochs: Count = 1
    """Updates on each batch of replies."""
    samples_per_prompt: Annotated[int, Field(ge=2)] = 8
    """The size of a group."""
    answer_check: Literal["auto", "number", "exact"] = "auto"
    """With no reward: compare values, or the whole reply. `auto` goes by the answer."""
    answer_column: Name | None = None
    """The column or `column.field` with the answer. By default `answer`, `solution` and so on."""
    pass_prompts: Annotated[int, Field(ge=2)] = 24
    """The held-out prompts on which pass@k is measured. The baselines use twice as many."""
    pass_samples: Count = 16
    """The replies to each of them, and so the largest k."""
    hard_steps: Whole = 2
    """Rounds of the demonstration on sums that are too hard."""
    variant_seeds: Annotated[int, Field(ge=2)] = 10
    """Seeds of the demonstration that compares GRPO, DAPO and GSPO on a table policy."""

    @property
    def task(self) -> str:
        return "sums:OwnProblems" if self.data else "sums:Sums"

    @property
    def expected_warnings(self) -> set[str]:
        """Its own task begins with replies that are cut off and score 0, and says so."""
        own = self.data or self.names_a_reward
        return super().expected_warnings if own else {"cut off", "constant"}

    @classmethod
    def adjusted(cls, defaults: Values, given: Values) -> Values:
        """The profile's template is its own model's, and the sums have no replies to imitate."""
        found = without(super().adjusted(defaults, given), "template" * ("model" in given))
        return found if "warm_start" in defaults else without(found, "warm_start")

    @model_validator(mode="after")
    def _score_what_is_sampled(self) -> Self:
        refuse(
            self.top_k or self.top_p < 1,
            "GRPO must score the distribution that it samples: leave top_k at 0 and top_p at 1.",
        )
        return self


LESSON = Lesson(
    "07_grpo.ipynb",
    GRPO,
    main="grpo",
    offers="the policy that totals orders",
    policies={"grpo": "GRPO"},
)
