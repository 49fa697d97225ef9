"""Lesson 06's pairs, its implicit reward, and its verdict."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from rlhf_nb.course import data_file
from rlhf_nb.errors import InputError
from rlhf_nb.evaluation.pairs import length_gaps, wins
from rlhf_nb.evaluation.verdict import headline
from rlhf_nb.maths import sequence_logprobs, should_flip
from rlhf_nb.methods.batches import FixedPair, sides_of
from rlhf_nb.methods.dpo import fixed_pairs, with_reference
from rlhf_nb.models import LanguageModel
from rlhf_nb.recipes.dpo import DPO
from rlhf_nb.recipes.run import LessonRun
from rlhf_nb.recipes.scoring import loader, training_reward
from rlhf_nb.records import Row
from rlhf_nb.rewards import Reward
from rlhf_nb.tasks.cases import fit_pair, without_answer
from rlhf_nb.tasks.splits import case_of
from rlhf_nb.tasks.task import Task
from rlhf_nb.training import processes
from rlhf_nb.training.stage import in_batches


class _WhenNeeded(Sequence[FixedPair]):
    """Pairs that the reference reads only once they are asked for."""

    def __init__(self, reference: LanguageModel, rows: Sequence[Row]) -> None:
        self._rows = rows
        self._pair = cache(
            lambda i: with_reference(reference, reference.encode_pairs([rows[i]]))[0]
        )

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, at: Any) -> Any:
        return [*map(self._pair, range(len(self))[at])] if isinstance(at, slice) else self._pair(at)


def pairs_to_train_on(
    reference: LanguageModel, rows: Sequence[Row], s: DPO, steps: int, labeller: Reward | None
) -> tuple[Sequence[FixedPair], Counter[str]]:
    """As many as the steps will read, shuffled, with counts of what became of them.

    More steps only add to the end of the list, so a run can be extended.
    """
    wanted, kept, counts = steps * s.batch_size * processes.count(), list[Row](), Counter[str]()
    for row in random.Random(s.seed).sample(rows, len(rows)):
        chosen, rejected = reference.encode_pairs([row])
        if chosen.reply_ids == rejected.reply_ids:
            counts["left out: the sides read alike"] += 1
            continue
        counts["with a reply cut short"] += not (chosen.finished and rejected.finished)
        kept.append(row)
        if len(kept) == wanted:
            break
    if not kept:
        raise InputError("No pair has two sides that differ within max_length.")
    size = math.gcd(s.micro_batch_size or 0, s.batch_size)
    for i, flip in enumerate(_flips(labeller, kept, size) if labeller else ()):
        counts["swapped by the labeller"] += flip
        if flip:
            kept[i] = kept[i] | {"chosen": kept[i]["rejected"], "rejected": kept[i]["chosen"]}
    counts = Counter(pairs=len(kept)) + counts
    # Time may run out long before the last pair.
    if s.minutes and s.data and processes.count() == 1:
        return _WhenNeeded(reference, kept), counts
    return fixed_pairs(reference, kept, size, _trunk(reference, s)), counts


def _trunk(reference: LanguageModel, s: DPO) -> int:
    """The blocks whose work is kept: the desk's pairs are few, and three runs read them."""
    keeps = not (s.data or s.lora_rank) and processes.count() == 1
    return (len(reference.blocks) - s.top_blocks) * keeps


def with_faults(
    reference: LanguageModel, pairs: Sequence[FixedPair], s: DPO
) -> Sequence[FixedPair]:
    """The desk's pairs, of which some now reject a kind reply with no answer, or a misfit."""
    if s.data:
        return pairs
    rows = {}
    for i, row in enumerate(pair.chosen.row for pair in pairs):
        if s.answerless_every and i % s.answerless_every == 0:
            rows[i] = row | {"rejected": without_answer(row)}
        elif s.misfit_every and i % s.misfit_every == s.misfit_every - 1 and row["news"] != "fixed":
            rows[i] = fit_pair(row)
    new = fixed_pairs(reference, [*rows.values()], 1, _trunk(reference, s)) if rows else []
    changed = dict(zip(rows, new, strict=True))
    return [changed.get(i, pair) for i, pair in enumerate(pairs)]


def _flips(labeller: Reward, rows: Sequence[Row], size: int) -> list[bool]:
    """Where the labeller prefers the rejected reply."""

    def work(some: Sequence[Row]) -> list[bool]:
        twice = [row for row in some for _ in range(2)]
        replies = [row[side] for row in some for side in ("chosen", "rejected")]
        scores = labeller([row["prompt"] for row in twice], replies, twice)
        return should_flip(*scores.view(-1, 2).T).tolist()

    return in_batches(work, rows, size, "labelling")


def labeller_for(run: LessonRun[DPO], task: Task) -> Reward | None:
    """What decides each training pair: a reward, the constitution, or else its given label."""
    s = run.settings
    if s.names_a_reward:
        return training_reward(run, task.splits.train)
    constitution = str(data_file("desk/constitution.rubric"))
    return loader(run, constitution)() if s.constitution else None


@torch.no_grad()
def shifts(policy: LanguageModel, pairs: Sequence[FixedPair], size: int = 4) -> Tensor:
    """log π - log π_ref: a row for the chosen replies, and one for the rejected."""

    def work(some: Sequence[FixedPair]) -> list[list[float]]:
        both, known = sides_of(some, policy.device)
        return (sequence_logprobs(policy.logprobs(both), both.mask) - known).view(2, -1).T.tolist()

    return torch.tensor(in_batches(work, pairs, size, "held-out pairs")).T


def preferred(policy: LanguageModel, pairs: Sequence[FixedPair], size: int = 4) -> Tensor:
    """1 where the implicit reward prefers the chosen reply. Replies that read alike get ½."""
    chosen, rejected = shifts(policy, pairs, size)
    differ = torch.tensor([pair.chosen.reply_ids != pair.rejected.reply_ids for pair in pairs])
    return wins((chosen - rejected) * differ)


def agreement_headline(rows: Sequence[Row], right: Tensor) -> dict[str, Any]:
    name = "agreement with the given labels: the longer reply, then the implicit reward"
    return headline(name, wins(length_gaps(rows)), right, [case_of(row) for row in rows])
