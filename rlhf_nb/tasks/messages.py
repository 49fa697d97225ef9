"""The desk's messages without notes, on which runs with `desk="messages"` go on."""

from functools import cached_property

from rlhf_nb.recipes.scoring import desk_reward
from rlhf_nb.recipes.starting_policy import written_replies
from rlhf_nb.records import Row
from rlhf_nb.rewards import Reward
from rlhf_nb.rewards.gold import gold_judge
from rlhf_nb.tasks.task import Task


class Messages(Task):
    template = "desk"

    @cached_property
    def demonstrations(self) -> list[Row]:
        return written_replies(self.splits.train, both_sides=True)

    def reward_parts(self, learnt: Reward) -> dict[str, Reward]:
        if not self.story:
            return {"reward": learnt}
        return dict(zip(("warmth", "relevance"), desk_reward(learnt, self.settings), strict=True))

    @cached_property
    def judges(self) -> dict[str, Reward]:
        return dict(vars(gold_judge(self.settings.gold)))
