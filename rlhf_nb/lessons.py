"""What release 0.1.0 offered under `rlhf_nb.lessons`, kept for programs that import it.

There is nothing to read here: it all hands over to `rlhf_nb.recipes` and `rlhf_nb.tasks`.
"""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any, TypeVar

from rlhf_nb.models import LanguageModel, Loading, Sampling
from rlhf_nb.recipes import *
from rlhf_nb.recipes.contest import gain
from rlhf_nb.recipes.reward_training import fit
from rlhf_nb.recipes.scoring import training_reward
from rlhf_nb.recipes.starting_policy import starting_policy
from rlhf_nb.recipes.verdict import Examiner as _Examiner
from rlhf_nb.recipes.verdict import examiner_for
from rlhf_nb.records import Row
from rlhf_nb.rewards import Reward
from rlhf_nb.runs.lessons.common import OnTheDesk, Policy, Training
from rlhf_nb.runs.lessons.schema import OAIF
from rlhf_nb.runs.run import Run
from rlhf_nb.tasks import Task, agreement, evaluator_data, load_pairs
from rlhf_nb.tasks.cases import desk_splits
from rlhf_nb.tasks.messages import Messages, desk_reward
from rlhf_nb.tasks.reverse_prompting import RULES, ReversePrompting
from rlhf_nb.tasks.splits import Splits
from rlhf_nb.tasks.splits import load_splits as _load_splits
from rlhf_nb.tasks.task import standardised, written_replies

T = TypeVar("T")


def from_settings(kind: type[T], settings: Any, **given: Any) -> T:
    """A dataclass, filled with the settings that have the names of its fields."""
    names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{k: v for k, v in settings if k in names} | given)


def loading(settings: Any, **given: Any) -> Loading:  # type: ignore[no-redef]
    return from_settings(Loading, settings, **given)


def load_splits(
    s: Training,
    need: Any,
    own: Splits | None = None,
    *,
    key: str = "prompt",
    limit: int | None = None,
    validate: bool = True,
) -> Splits:
    own = own or (desk_splits(s.desk, s.rehearse) if isinstance(s, OnTheDesk) else desk_splits())
    return _load_splits(s, need, own, key=key, limit=limit, validate=validate)


def rewrite_splits(s: OAIF) -> Splits:
    return ReversePrompting(s).splits


def demonstrations(s: OAIF, rows: Sequence[Row]) -> list[Row]:
    return ReversePrompting(s).hurried(rows)


def prompt_format(s: OAIF) -> tuple[str, str]:
    return ReversePrompting(s).prompt_format


class Examiner(_Examiner):  # type: ignore[no-redef]
    @classmethod
    def for_run(
        cls, run: Run[Any], start: LanguageModel, sampling: Sampling, reward: Reward
    ) -> "Examiner":
        s = run.settings
        task = Messages(s) if isinstance(s, Policy) and not s.data else Task(s)
        made = examiner_for(run, task, start, sampling, reward)
        return cls(start, sampling, made.measures, main=made.main, samples=made.n, seed=made.seed)


# Each of the release's modules is now this one.
_MODULES = "common contest data machine pairs policies questions "
_MODULES += "relabelling rewrites scoring steering verdict workbench"
for _name in _MODULES.split():
    globals()[_name] = sys.modules[f"{__name__}.{_name}"] = sys.modules[__name__]
