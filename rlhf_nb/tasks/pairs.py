"""Preference pairs: loading them, training a reward model on them, and judging the result."""

import random
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlhf_nb.errors import InputError
from rlhf_nb.maths import bradley_terry_loss
from rlhf_nb.methods import Formula
from rlhf_nb.models.classifier import Classifier
from rlhf_nb.recipes.building import loading, steps_for
from rlhf_nb.records import Row, read_rows
from rlhf_nb.runs import processes
from rlhf_nb.runs.run import Run
from rlhf_nb.runs.training.optimiser import Optimiser
from rlhf_nb.runs.training.stage import Stage
from rlhf_nb.tasks.cases import preference_pairs
from rlhf_nb.tasks.splits import Splits, by_split, desk_pairs, eval_rows, load_splits


@dataclass
class Pairs:
    """`every()` streams all the rows to relabel; `splits` holds those to train and judge on."""

    every: Callable[[], Iterator[Row]]
    total: int
    splits: Splits


def load_pairs(s: Any) -> Pairs:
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
        return Pairs(every, total, splits)
    clean = preference_pairs() if s.desk == "cases" else desk_pairs()
    rows, shuffler = [row | {"noisy": False} for row in clean], random.Random(s.seed)
    for name in ("train", "validation", "heldout"):
        part = [row for row in rows if row["split"] == name]
        for row in shuffler.sample(part, round(s.noise * len(part))):
            row.update(chosen=row["rejected"], rejected=row["chosen"], noisy=True)
    own = by_split(rows, s.rehearse)
    own.train = own.train[: s.train_size]
    return Pairs(rows.__iter__, len(rows), load_splits(s, "pairs", own))


def new_reward_model(s: Any, name: str | None = None) -> Classifier:
    """On the support desk the model reads the reply alone, since tone needs no more.

    A fixed cue follows it. The score is read there, and not at whatever word ends the reply.
    """
    usual = "{prompt} {reply}" if s.data else "{reply}\nThe tone of this reply is"
    template = s.reward_template or usual
    lora = {"rank": s.lora_rank, "alpha": s.lora_alpha, "targets": s.lora_targets, "seed": s.seed}
    return Classifier.untrained(name or s.model, loading(s, template="auto"), template, **lora)


def fit(
    run: Run,
    model: Classifier,
    rows: Sequence[Row],
    name: str = "reward_model",
    loss: Formula = bradley_terry_loss,
) -> Stage:
    """Train with the lesson's settings."""
    from rlhf_nb.methods.reward_model import encode_pairs, train_reward_model  # a slow import

    s, pairs = run.settings, encode_pairs(model, rows)
    if len(pairs) < len(rows):
        ties = len(rows) - len(pairs)
        print(f"{ties} of {len(rows)} pairs are ties within max_length, and are left out.")
    stage = run.stage(name, Optimiser.from_settings(model, s), steps_for(s, len(pairs)))
    return train_reward_model(model, pairs, stage, s.batch_size, loss=loss)


def reward_model_from_base(run: Run, rows: Sequence[Row]) -> Path:
    """Train `reward_base` for one pass over the pairs in PPO's own data."""
    if not all("rejected" in row for row in rows):
        raise InputError(
            "reward_base needs preference pairs in data. Otherwise set reward or reward_model."
        )
    from rlhf_nb.methods.reward_model import encode_pairs, train_reward_model

    s = run.settings
    lora = {"lora_rank": 16, "lora_alpha": 16, "lora_targets": ["all-linear"]}  # not the policy's
    model = new_reward_model(s.model_copy(update=lora), s.reward_base)
    pairs = encode_pairs(model, rows)
    optimiser = Optimiser(model, 1e-4, max_grad_norm=1.0, micro_batch_size=s.micro_batch_size)
    stage = run.stage("reward_model", optimiser, max(1, len(pairs) // (16 * processes.count())))
    train_reward_model(model, pairs, stage, 16)
    return run.save(model, "reward_model")


def agreement(given: Sequence[Row], relabelled: Sequence[Row]) -> tuple[str, Tensor, Tensor]:
    """The headline's name, and each held-out pair's result before and after.

    The desk's clean labels are known. For other data, the model is compared with always choosing
    the longer reply, by agreement with the given labels. A tie counts as half.
    """
    if all("noisy" in row for row in given):
        before = torch.tensor([not row["noisy"] for row in given])
        after = torch.tensor([row["noisy"] == row["flipped"] for row in relabelled])
        return "agreement with the clean labels", before.float(), after.float()
    longer = torch.tensor(
        [len(row["chosen"].strip()) - len(row["rejected"].strip()) for row in given]
    )
    margins = [
        ((row["score_chosen"] or 0) - (row["score_rejected"] or 0)) * (-1) ** row["flipped"]
        for row in relabelled
    ]
    name = "agreement with the given labels: the longer reply, then the reward model"
    return name, (longer.sign() + 1) / 2, (torch.tensor(margins).sign() + 1) / 2
