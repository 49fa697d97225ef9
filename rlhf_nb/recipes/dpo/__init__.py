"""Lesson 06: offline DPO."""

from typing import Literal

from rlhf_nb.recipes.generating import Judged
from rlhf_nb.recipes.lesson import Lesson
from rlhf_nb.settings import Count, Evaluating, Positive, Weight, Whole


class DPO(Judged, Evaluating):
    idle, need = ("embedder", "samples_per_prompt"), "pairs"
    leave_the_story = ("data", "reward", "reward_model")

    beta: Positive = 0.1
    """The KL weight."""
    loss: Literal["dpo", "ipo"] = "dpo"
    """DPO widens each pair's margin without end. IPO aims for a margin of 1 / (2 `beta`)."""
    chosen_weight: Weight = 0
    """The weight of the chosen reply's likelihood, which is added to the loss."""
    top_blocks: Count = 4
    """The blocks that train, where `lora_rank` is 0."""
    micro_batch_size: Count | None = 2
    """Pairs per backward pass. It saves memory and leaves the result alone."""
    constitution: bool = False
    """With no reward given, let lesson 01's evaluator label the pairs by their tone."""
    answerless_every: Whole = 0
    """On the desk, every so many pairs reject a reply with no answer in the remedy. 0: none."""
    misfit_every: Whole = 0
    """Likewise for pairs that reject a phrase which does not fit the news."""
    baselines: bool | None = None
    """Also train by DPO alone, and on the chosen replies alone. By default, only on the desk."""

    @property
    def task(self) -> str:
        return "task:OwnPairs" if self.data else "desk:DeskPairs"


LESSON = Lesson(
    "06_offline_dpo.ipynb",
    DPO,
    needs=("evaluator",),
    main="dpo",
    offers="offline DPO's policies",
    policies={"dpo_alone": "DPO alone", "dpo": "offline DPO"},
)
