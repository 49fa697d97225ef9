"""What a model is asked to do: the rows, the format, the reward's parts and the judges."""

from rlhf_nb.tasks.choice import task_for
from rlhf_nb.tasks.pairs import agreement, load_pairs
from rlhf_nb.tasks.splits import case_of
from rlhf_nb.tasks.task import Task, total
from rlhf_nb.tasks.yes_no_questions import evaluator_data, rubric_for
