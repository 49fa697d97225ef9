from typing import Any

from rlhf_nb.models import LanguageModel, Sampling
from rlhf_nb.recipes import examiner_for, verdict
from rlhf_nb.rewards import Reward
from rlhf_nb.runs.lessons.schema import Policy
from rlhf_nb.runs.run import Run
from rlhf_nb.tasks import Task
from rlhf_nb.tasks.messages import Messages


class Examiner(verdict.Examiner):
    @classmethod
    def for_run(
        cls, run: Run[Any], start: LanguageModel, sampling: Sampling, reward: Reward
    ) -> "Examiner":
        s = run.settings
        task = Messages(s) if isinstance(s, Policy) and not s.data else Task(s)
        made = examiner_for(run, task, start, sampling, reward)
        return cls(start, sampling, made.measures, main=made.main, samples=made.n, seed=made.seed)
