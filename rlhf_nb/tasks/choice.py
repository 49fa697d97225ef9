"""Which task the settings ask for."""

from rlhf_nb.runs.lessons.schema import Policy
from rlhf_nb.tasks.desk import Desk
from rlhf_nb.tasks.messages import Messages
from rlhf_nb.tasks.task import Task


def task_for(settings: Policy) -> Task:
    kind = Task if settings.data else Desk if settings.desk == "cases" else Messages
    return kind(settings)
