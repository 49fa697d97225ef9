"""Which task the settings ask for."""

from typing import Any

from rlhf_nb.runs.lessons.schema import OAIF, Generating, Policy
from rlhf_nb.tasks.desk import Desk
from rlhf_nb.tasks.messages import Messages
from rlhf_nb.tasks.reverse_prompting import ReversePrompting
from rlhf_nb.tasks.task import Task


def task_for(settings: Generating) -> Task[Any]:
    if isinstance(settings, OAIF):
        return ReversePrompting(settings)
    if isinstance(settings, Policy) and not settings.data:
        return Desk(settings) if settings.desk == "cases" else Messages(settings)
    return Task(settings)
