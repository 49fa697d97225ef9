from collections.abc import Sequence

from rlhf_nb.recipes import annotator_for, by_instruction
from rlhf_nb.records import Row
from rlhf_nb.runs.lessons.schema import OAIF
from rlhf_nb.tasks.reverse_prompting import RULES, ReversePrompting
from rlhf_nb.tasks.splits import Splits


def rewrite_splits(s: OAIF) -> Splits:
    return ReversePrompting(s).splits


def demonstrations(s: OAIF, rows: Sequence[Row]) -> list[Row]:
    return ReversePrompting(s).hurried(rows)


def prompt_format(s: OAIF) -> tuple[str, str]:
    return ReversePrompting(s).prompt_format
