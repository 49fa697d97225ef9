"""Lesson 08: seven methods, compared at equal KL."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from rlhf_nb.errors import Unavailable
from rlhf_nb.recipes.lesson import Lesson
from rlhf_nb.settings import Building, Count, Name, Positive, Rehearsing, Resumable, Weight, Whole


class Compare(Rehearsing, Resumable, Building):
    steps: Count = 24
    """Optimiser updates of each method that trains here."""
    batch_size: Count = 8
    """Their prompts per update."""
    micro_batch_size: Count | None = None
    """Rows per backward pass. It saves memory and leaves the result alone."""
    learning_rate: Weight = 1e-4
    """The rate of both kinds of DPO, and of GRPO."""
    beta: Positive = 0.1
    """DPO's KL weight."""
    lora_rank: Whole = 8
    """For the methods that train here. 0 trains the same weights as PPO did."""
    sft_learning_rate: Weight = 1e-4
    """The rate of fine-tuning on the best samples, which takes as many updates as DPO."""
    best_of: Annotated[list[Count], Field(min_length=1)] = [2, 4, 16]
    """The values of N. The methods are compared at the largest of their KLs that all reach."""
    kl_tolerance: Weight = 0.15
    """How near to that KL a method must come, in nats. Its measurement is no more exact."""
    kl_tries: Count = 3
    """The most points that are measured in the search for it, for each method."""
    judge_model: Name | None = None
    """The chat model whose biases as a judge are measured. If unset, the starting policy."""
    judge_pairs: Annotated[int, Field(ge=2)] = 50
    """The pairs of replies that it reads. Each makes four questions."""
    eval_size: Annotated[int, Field(ge=2)] = 100
    """The most held-out prompts to use."""
    contest_every: Count = 1
    """The methods are compared on every n-th of them. The headline uses all."""
    eval_samples: Count = 1
    """Replies drawn for each held-out prompt, at each point."""
    save_every: Count = 8
    """Steps between checkpoints."""
    trust_remote_code: bool = False
    """Lets the repositories of the policy, the reward model and the judge run their own Python."""

    def check_beside(self, others: Mapping[str, Mapping[str, Any]]) -> None:
        for lesson, used in others.items():
            if own := [name for name in ("data", "reward") if used.get(name)]:
                raise Unavailable(
                    f"compare needs the support desk, and {lesson} has your own {own[0]}. "
                    "To compare such runs, open the workbench."
                )
        if len({used["model"] for used in others.values()}) > 1:
            raise Unavailable("compare needs ppo and vas to start from the same model.")

    @model_validator(mode="after")
    def _share_a_start(self) -> Self:
        if self.profile == "full":
            raise Unavailable(
                "compare needs one starting policy and one reward, and the full profile's recipes "
                "each have their own. Use the laptop profile."
            )
        return self


LESSON = Lesson("08_compare.ipynb", Compare, needs=("ppo", "vas"), main="dpo")
