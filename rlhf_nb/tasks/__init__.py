"""What a model is asked to do: the rows, the format, the reward's parts and the judges."""

from typing import Any

from rlhf_nb.runs.lessons.common import Generating, Policy
from rlhf_nb.runs.lessons.schema import DPO, GRPO, OAIF, Overopt
from rlhf_nb.tasks.desk import Desk
from rlhf_nb.tasks.messages import Messages
from rlhf_nb.tasks.pairs import agreement, load_pairs
from rlhf_nb.tasks.preferences import DeskPairs, OwnPairs, chosen_replies
from rlhf_nb.tasks.reverse_prompting import ReversePrompting
from rlhf_nb.tasks.splits import case_of
from rlhf_nb.tasks.sums import Sums, hard_orders
from rlhf_nb.tasks.task import Task, total
from rlhf_nb.tasks.yes_no_questions import evaluator_data, rubric_for


def task_for(settings: Generating) -> Task[Any]:
    """The task that the settings ask for."""
    if isinstance(settings, OAIF):
        return ReversePrompting(settings)
    if isinstance(settings, Policy) and not settings.data:
        return Desk(settings) if settings.desk == "cases" else Messages(settings)
    if isinstance(settings, DPO):
        return OwnPairs(settings) if settings.data else DeskPairs(settings)
    if isinstance(settings, GRPO) and not settings.data:
        return Sums(settings)
    if isinstance(settings, Overopt) and not settings.data:
        return Desk(settings)
    return Task(settings)
