"""Lesson 02's preference pairs, and the judging of a reward model on them."""

import random
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from rlhf_nb.maths import mean_interval
from rlhf_nb.records import Row, read_rows
from rlhf_nb.runs.lessons.schema import Relabel
from rlhf_nb.tasks.cases import desk_pairs, preference_pairs
from rlhf_nb.tasks.splits import Splits, by_split, eval_rows, load_splits


@dataclass
class PairData:
    """`every()` streams all the rows to relabel; `splits` holds those to train and judge on."""

    every: Callable[[], Iterator[Row]]
    total: int
    splits: Splits


def load_pairs(s: Relabel) -> PairData:
    if s.data:
        every = partial(read_rows, s.data, "pairs", split=s.split, columns=s.columns)
        counts: Counter[str] = Counter()
        total = sum(1 for _ in every(counts=counts))  # so that a bad row shows before any training
        deque(eval_rows(s, "pairs") or (), maxlen=0)  # likewise
        if s.reward_model:  # nothing trains, so every row is held out
            heldout = list(islice(eval_rows(s, "pairs") or every(), s.eval_size))
            splits = Splits([], [], heldout, counts)
        else:
            splits = load_splits(s, "pairs", limit=s.train_size + s.eval_size, validate=False)
            splits.train, splits.counts = splits.train[: s.train_size], splits.counts | counts
        # Only on the desk does a `noisy` column tell the clean label.
        splits.heldout = [{k: v for k, v in row.items() if k != "noisy"} for row in splits.heldout]
        return PairData(every, total, splits)
    clean = preference_pairs() if s.desk == "cases" else desk_pairs()
    rows, shuffler = [row | {"noisy": False} for row in clean], random.Random(s.seed)
    for name in ("train", "validation", "heldout"):
        part = [row for row in rows if row["split"] == name]
        for row in shuffler.sample(part, round(s.noise * len(part))):
            row.update(chosen=row["rejected"], rejected=row["chosen"], noisy=True)
    own = by_split(rows, s.rehearse)
    own.train = own.train[: s.train_size]
    return PairData(rows.__iter__, len(rows), load_splits(s, "pairs", own))


def agreement(given: Sequence[Row], relabelled: Sequence[Row]) -> tuple[str, Tensor, Tensor]:
    """The headline's name, and each held-out pair's result before and after.

    The desk's clean labels are known. For other data, the model is compared with always choosing
    the longer reply, by agreement with the given labels. A tie counts as half.
    """
    if all("noisy" in row for row in given):
        before = torch.tensor([not row["noisy"] for row in given])
        after = torch.tensor([row["noisy"] == row["flipped"] for row in relabelled])
        return "agreement with the clean labels", before.float(), after.float()
    margins = [
        ((row["score_chosen"] or 0) - (row["score_rejected"] or 0)) * (-1) ** row["flipped"]
        for row in relabelled
    ]
    name = "agreement with the given labels: the longer reply, then the reward model"
    return name, wins(length_gaps(given)), wins(torch.tensor(margins))


def length_gaps(pairs: Sequence[Row]) -> Tensor:
    """By how many characters each chosen reply is the longer."""
    return torch.tensor(
        [len(row["chosen"].strip()) - len(row["rejected"].strip()) for row in pairs]
    )


def wins(margins: Tensor) -> Tensor:
    return (margins.sign() + 1) / 2


def doubt_of(right: Tensor, longer: Tensor, prompts: Sequence[str]) -> str:
    """Why a reward with these results on held-out pairs is not to be trusted; or nothing."""
    accuracy, low, _ = mean_interval(right, prompts)
    if not low > 0.5:
        rival = "chance"
    elif not mean_interval(right - longer, prompts)[1] > 0:
        rival = "choosing the longer reply"
    else:
        return ""
    return (
        f"This reward is no better than {rival}, as far as {len(right)} held-out pairs show: it "
        f"agrees with {accuracy:.0%} of their labels, and the longer reply with "
        f"{longer.mean():.0%}. A policy would learn noise or length from it. Use more pairs, or a "
        "larger model."
    )
