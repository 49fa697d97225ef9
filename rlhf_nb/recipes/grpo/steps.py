"""Lesson 07's reward and configuration, and its second looks at a policy."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from rlhf_nb.evaluation.verdict import Examiner, Verdict
from rlhf_nb.methods.grpo import GRPOConfig
from rlhf_nb.models import LanguageModel, Sampling
from rlhf_nb.recipes.building import from_settings
from rlhf_nb.recipes.grpo import GRPO
from rlhf_nb.recipes.run import LessonRun
from rlhf_nb.recipes.scoring import training_reward
from rlhf_nb.records import Row
from rlhf_nb.rewards import AnswerCheck, Reward
from rlhf_nb.tasks.task import Task


def checked_reward(run: LessonRun[GRPO], task: Task) -> Reward:
    """`reward`, else `reward_model`, else the check of each row's answer."""
    s, splits = run.settings, task.splits
    if s.names_a_reward:
        return training_reward(run, splits.train)
    check = AnswerCheck(s.answer_check, s.answer_column)
    for row in (*splits.train, *splits.validation, *splits.heldout):
        check.answers(row)
    return check


def grpo_config(s: GRPO, sampling: Sampling) -> GRPOConfig:
    own = s.advantage == "grpo"
    by_length = own if s.divide_by_length is None else s.divide_by_length
    return from_settings(GRPOConfig, s, sampling, divide_by_length=by_length, kl_in_score=not own)


def greedy(examiner: Examiner) -> Examiner:
    """The same examiner, but every policy always writes its likeliest token."""
    return replace(examiner, sampling=replace(examiner.sampling, temperature=0.0), draws=None)


def with_more_tokens(examiner: Examiner, rows: Sequence[Row], times: int = 4) -> Verdict:
    """The starting policy's verdict with a longer limit, as far as `max_length` has room."""
    start, now = examiner.start, examiner.sampling.max_new_tokens
    longest = max(len(start.codec.encode_prompt(row["prompt"], now)) for row in rows)
    sampling = replace(
        examiner.sampling, max_new_tokens=min(times * now, start.codec.max_length - longest)
    )
    return replace(examiner, sampling=sampling, draws=None)(start, rows)


def repeated_scores(
    examiner: Examiner, policy: LanguageModel, rows: Sequence[Row], n: int
) -> Tensor:
    """The reward of `n` replies to each row, as (row, n)."""
    alone = Examiner(policy, examiner.sampling, {}, seed=examiner.seed)  # so no KL is computed
    samples, _ = alone.draw(policy, rows, n, purpose="sampling")
    return examiner.measures["reward"].of(samples).cpu().view(len(rows), n)
