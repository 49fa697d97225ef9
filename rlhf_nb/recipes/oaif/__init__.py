"""Lesson 05: online DPO, on reverse prompting."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rlhf_nb.recipes.generating import Generating
from rlhf_nb.recipes.lesson import Lesson
from rlhf_nb.settings import Count, Evaluating, Positive, Share, Values, Whole, refuse, without


class OAIF(Generating, Evaluating):
    idle, leave_the_story = (), ("data", "reward", "reward_model")

    beta: Positive = 0.1
    """The KL weight."""
    samples_per_prompt: Annotated[int, Field(ge=2)] = 4
    """Replies drawn for each training prompt."""
    rejected: Literal["worst", "rest"] = "worst"
    """Pair a prompt's best sample with its worst, or with every sample that scores lower."""
    every_rule: bool = False
    """Rewrite each built-in training message by all eight rules, in one batch, and not by three."""
    vague_share: Share = 0
    """The share of the course's own warm-start answers that is replaced by a vague one."""
    cold_steps: Whole = 8
    """Updates in the demonstration of DPO without a warm start."""
    ai_feedback: bool = False
    """Also try `model` as the annotator, for as many steps as lead to the first evaluation."""
    loss_type: Literal["sigmoid", "ipo", "hinge"] = "sigmoid"
    """DPO's own loss, or a variant."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0
    """The assumed share of wrong preferences, for the sigmoid loss."""
    annotator: Literal["similarity", "closest_n", "choice"] = "similarity"
    """Compare with the true instruction, with the n-th closest, or pick among the eight rules."""
    closest_n: Count | None = None
    """By default a quarter of the instructions."""
    prompt_style: Literal["short", "chat"] = "short"
    """Three lines, or two user turns with fenced texts."""

    @property
    def task(self) -> str:
        return "reverse_prompting:ReversePrompting"

    @property
    def trims(self) -> bool:
        return self.template == "auto"  # its prompts end in "Instruction:"

    @classmethod
    def keeps_its_task(cls, given: Values) -> bool:
        return not any(map(given.get, (*cls.leave_the_story, "eval_data", "annotator")))

    @classmethod
    def adjusted(cls, defaults: Values, given: Values) -> Values:
        """The eight rules are the course's own."""
        own = bool(given.get("data") or given.get("eval_data"))
        return without(super().adjusted(defaults, given), "annotator" * own)

    @model_validator(mode="after")
    def _know_the_rules(self) -> Self:
        own = self.data or self.eval_data
        refuse(
            own and self.annotator == "choice" and not self.names_a_reward,
            "The annotator `choice` knows only the course's rules. Set annotator to similarity.",
        )
        return self


LESSON = Lesson(
    "05_oaif_dpo.ipynb",
    OAIF,
    main="oaif",
    offers="the instruction guesser",
    policies={"oaif": "OAIF"},
)
