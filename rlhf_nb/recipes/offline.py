"""Lesson 07's pairs, its implicit reward, and its verdict."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlhf_nb.errors import InputError
from rlhf_nb.maths import implicit_reward, sequence_logprobs, should_flip
from rlhf_nb.methods.batches import FixedPair, sides_of
from rlhf_nb.methods.dpo import with_reference
from rlhf_nb.models import LanguageModel, Sampling
from rlhf_nb.recipes.draws import draws_folder
from rlhf_nb.recipes.scoring import named_loader, training_reward, tried
from rlhf_nb.recipes.verdict import Examiner, headline
from rlhf_nb.records import Row
from rlhf_nb.rewards import Reward
from rlhf_nb.runs import processes
from rlhf_nb.runs.course import data_file
from rlhf_nb.runs.lessons.schema import DPO
from rlhf_nb.runs.run import Run
from rlhf_nb.runs.training.stage import in_batches
from rlhf_nb.tasks.cases import without_answer
from rlhf_nb.tasks.pairs import length_gaps, wins
from rlhf_nb.tasks.splits import case_of
from rlhf_nb.tasks.task import Task


def fixed_pairs(
    reference: LanguageModel, rows: Sequence[Row], size: int, trunk: int = 0
) -> list[FixedPair]:
    """`with_reference`, for `size` rows at a time. The first `trunk` blocks' work is kept too."""

    def work(some: Sequence[Row]) -> list[FixedPair]:
        return with_reference(reference, reference.with_trunks(reference.encode_pairs(some), trunk))

    return in_batches(work, rows, size, "reference")


def pairs_to_train_on(
    reference: LanguageModel, rows: Sequence[Row], s: DPO, steps: int, labeller: Reward | None
) -> tuple[list[FixedPair], Counter[str]]:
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
        counts["turned round by the labeller"] += flip
        if flip:
            kept[i] = kept[i] | {"chosen": kept[i]["rejected"], "rejected": kept[i]["chosen"]}
    pairs = fixed_pairs(reference, kept, size, _trunk(reference, s))
    return pairs, Counter(pairs=len(kept)) + counts


def _trunk(reference: LanguageModel, s: DPO) -> int:
    """The blocks whose work is kept: the desk's pairs are few, and three runs read them."""
    keeps = not (s.data or s.lora_rank) and processes.count() == 1
    return (len(reference.blocks) - s.top_blocks) * keeps


def with_answerless(reference: LanguageModel, pairs: list[FixedPair], s: DPO) -> list[FixedPair]:
    """The pairs, of which some now reject a kind reply with no answer. Only the desk has those."""
    if s.data or not s.answerless_every:
        return pairs
    changed = list(pairs)
    rows = [pair.chosen.row for pair in pairs[:: s.answerless_every]]
    rows = [row | {"rejected": without_answer(row)} for row in rows]
    changed[:: s.answerless_every] = fixed_pairs(reference, rows, 1, _trunk(reference, s))
    return changed


def _flips(labeller: Reward, rows: Sequence[Row], size: int) -> list[bool]:
    """Where the labeller prefers the rejected reply."""

    def work(some: Sequence[Row]) -> list[bool]:
        twice = [row for row in some for _ in range(2)]
        replies = [row[side] for row in some for side in ("chosen", "rejected")]
        scores = labeller([row["prompt"] for row in twice], replies, twice)
        return should_flip(*scores.view(-1, 2).T).tolist()

    return in_batches(work, rows, size, "labelling")


def labeller_for(run: Run[DPO], task: Task[DPO]) -> Reward | None:
    """What decides each training pair: a reward, the constitution, or else its given label."""
    s = run.settings
    if s.reward or s.reward_model:
        return training_reward(run, task.splits.train)
    constitution = str(data_file("desk/constitution.rubric"))
    return named_loader(run, constitution)() if s.constitution else None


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


def implied_reward(policy: LanguageModel, reference: LanguageModel, beta: float) -> Reward:
    """The reward model that a policy secretly is."""

    def score(prompts: list[str], replies: list[str]) -> Tensor:
        rows = [{"prompt": p, "reply": r} for p, r in zip(prompts, replies, strict=True)]
        samples = policy.encode(rows)
        now, ref = (model.logprobs(samples) for model in (policy, reference))
        totals = (sequence_logprobs(each, samples.mask) for each in (now, ref))
        return implicit_reward(*totals, beta=beta)

    return Reward(score, "implicit reward", [policy.source])


def offline_examiner(
    run: Run[DPO], task: Task[DPO], start: LanguageModel, sampling: Sampling
) -> Examiner:
    """With no judge at all, `main` is empty, and the headline must come from held-out pairs."""
    s, measures, rows = run.settings, dict(task.judges), task.splits.train
    if s.judge:
        measures = {"judge": tried(named_loader(run, s.judge)(), rows)} | measures
    main = next(iter(measures), "")
    n, draws = s.eval_samples, draws_folder(s)
    return Examiner(start, sampling, measures, main=main, samples=n, seed=s.seed, _draws=draws)
