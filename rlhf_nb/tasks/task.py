"""A task: all that lessons 03, 04 and 06 need to know about what the policy is asked to do."""

from functools import cached_property
from pathlib import Path

from rlhf_nb.models.language import LanguageModel
from rlhf_nb.models.samples import Sampling
from rlhf_nb.recipes.scoring import named_reward, standardised, training_reward
from rlhf_nb.recipes.starting_policy import written_replies
from rlhf_nb.recipes.verdict import Examiner
from rlhf_nb.records import Row
from rlhf_nb.rewards import Reward
from rlhf_nb.runs.lessons.schema import Policy
from rlhf_nb.runs.run import Run
from rlhf_nb.tasks.splits import Splits, load_splits


class Task:
    """As it stands, a user's own data and reward. The support desk fills in more."""

    template = "auto"

    def __init__(self, settings: Policy) -> None:
        self.settings = settings

    @cached_property
    def splits(self) -> Splits:
        return load_splits(self.settings, "prompts")

    @property
    def story(self) -> bool:
        """Whether both rows and reward are the course's own, which its demonstrations need."""
        return not (self.settings.data or self.settings.reward)

    @cached_property
    def demonstrations(self) -> list[Row]:
        """What a warm start imitates."""
        return written_replies(self.splits.train)

    @property
    def shipped(self) -> Path | None:
        """The result of that warm start, if it comes with the course."""
        return None

    @property
    def usual_replies(self) -> list[Row]:
        """The replies whose scores set the reward model's zero and scale."""
        return self.demonstrations

    def learnt_reward(self, run: Run) -> Reward:
        """The reward that the settings name. In the story: lesson 02's model, as a z-score."""
        reward = training_reward(run, self.splits.train)
        return standardised(reward, self.usual_replies) if self.story else reward

    def reward_parts(self, learnt: Reward) -> dict[str, Reward]:
        """The terms of the reward that a policy is finally trained on."""
        return {"reward": learnt}

    @cached_property
    def judges(self) -> dict[str, Reward]:
        """Measures that nothing trains on. The first gives the headline."""
        return {}

    @property
    def opinions(self) -> dict[str, Reward]:
        """For the widgets: measures from 0 to 1 that suit any prompt that a reader types."""
        return self.judges

    def examiner(
        self, run: Run, start: LanguageModel, sampling: Sampling, reward: Reward
    ) -> Examiner:
        """The headline is `judge`'s; else the gold judge's, in the story; else the reward's."""
        s, measures = self.settings, {"reward": reward} | self.judges
        main = next(iter(self.judges)) if self.story else "reward"
        if s.judge:
            measures["judge"], main = named_reward(run, s.judge), "judge"
        return Examiner(start, sampling, measures, main=main, samples=s.eval_samples, seed=s.seed)


def total(parts: dict[str, Reward]) -> Reward:
    first, *rest = parts.values()
    return sum(rest, first)
