"""Lesson 02's data and files: noisy labels in, relabelled pairs out, in level memory."""

import json
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlhf_nb.errors import InputError
from rlhf_nb.lessons.common import loading, steps_for
from rlhf_nb.lessons.data import Splits, desk_pairs, eval_rows, load_splits
from rlhf_nb.maths import bradley_terry_loss, should_flip
from rlhf_nb.methods import Formula
from rlhf_nb.methods.relabel import relabel
from rlhf_nb.models.classifier import Classifier
from rlhf_nb.records import Row, read_jsonl, read_rows, save_dataset, split_name
from rlhf_nb.runs import processes
from rlhf_nb.runs.optimiser import Optimiser
from rlhf_nb.runs.run import Run
from rlhf_nb.runs.stage import Stage, progress_bar, seed_from

CHUNK = 64  # rows scored together and saved together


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
        if s.reward_model:  # nothing trains, so every row is held out
            heldout = list(islice(eval_rows(s, "pairs") or every(), s.eval_size))
            return Pairs(every, total, Splits([], [], heldout, counts))
        splits = load_splits(s, "pairs", limit=s.train_size + s.eval_size, validate=False)
        splits.train, splits.counts = splits.train[: s.train_size], splits.counts | counts
        return Pairs(every, total, splits)
    rows, shuffler = [row | {"noisy": False} for row in desk_pairs()], random.Random(s.seed)
    parts = [
        [row for row in rows if row["split"] == name] for name in ("train", "validation", "heldout")
    ]
    for part in parts:
        for row in shuffler.sample(part, round(s.noise * len(part))):
            row.update(chosen=row["rejected"], rejected=row["chosen"], noisy=True)
    splits = load_splits(s, "pairs", Splits(parts[0][: s.train_size], parts[1], parts[2]))
    return Pairs(rows.__iter__, len(rows), splits)


def new_reward_model(s: Any, name: str | None = None) -> Classifier:
    """On the support desk the model reads the reply alone: tone needs no more."""
    template = s.reward_template or ("{prompt} {reply}" if s.data else "{reply}")
    options = {
        "rank": s.lora_rank,
        "alpha": s.lora_alpha,
        "targets": s.lora_targets,
        "seed": s.seed,
    }
    return Classifier.untrained(name or s.model, loading(s, template="auto"), template, **options)


def fit(
    run: Run,
    model: Classifier,
    rows: Sequence[Row],
    name: str = "reward_model",
    loss: Formula = bradley_terry_loss,
) -> Stage:
    """Train with the lesson's settings."""
    from rlhf_nb.methods.reward_model import (
        encode_pairs,
        train_reward_model,
    )  # TRL is slow to import

    s, pairs = run.settings, encode_pairs(model, rows)
    if len(pairs) < len(rows):
        print(
            f"{len(rows) - len(pairs)} of {len(rows)} pairs are ties within max_length, and are left out."
        )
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
    model = new_reward_model(s.model_copy(update={"lora_rank": 16}), s.reward_base)
    pairs = encode_pairs(model, rows)
    optimiser = Optimiser(model, 1e-4, max_grad_norm=1.0, micro_batch_size=s.micro_batch_size)
    stage = run.stage("reward_model", optimiser, max(1, len(pairs) // (16 * processes.count())))
    train_reward_model(model, pairs, stage, 16)
    return run.save(model, "reward_model")


def fold_of(row: Row, folds: int) -> int:
    return seed_from(row["prompt"]) % folds


def out_of_fold(
    run: Run, rows: Sequence[Row], loss: Formula, flip: Formula
) -> dict[tuple[str, ...], Row]:
    """A verdict on each training row from a model trained on the other folds."""
    s, verdicts = run.settings, {}
    for fold in range(s.folds if s.folds > 1 else 0):
        if inside := [row for row in rows if fold_of(row, s.folds) == fold]:
            model = new_reward_model(s)
            fit(
                run,
                model,
                [row for row in rows if fold_of(row, s.folds) != fold],
                f"fold_{fold}",
                loss,
            )
            texts = [{key: row[key] for key in ("prompt", "chosen", "rejected")} for row in inside]
            verdicts |= zip(map(_key, inside), judge(model, texts, s.margin, flip), strict=True)
    return verdicts


def _key(row: Row) -> tuple[str, ...]:
    return row["prompt"], row["chosen"], row["rejected"]


def judge(
    model: Classifier, rows: Sequence[Row], margin: float = 0.0, flip: Formula = should_flip
) -> list[Row]:
    """Relabel rows in memory. Chunks do not depend on the number of processes, so nor do scores."""
    chunks = [list(rows[i : i + CHUNK]) for i in range(0, len(rows), CHUNK)]
    done = processes.shared(
        lambda mine: list(relabel(model, mine, margin=margin, flip=flip)), chunks
    )
    return list(chain.from_iterable(done))


def relabel_all(
    run: Run,
    model: Classifier,
    pairs: Pairs,
    *,
    loss: Formula = bradley_terry_loss,
    flip: Formula = should_flip,
) -> Path:
    """Write `relabelled.jsonl` and the saved dataset `relabelled/`. A resumed run goes on at its row."""
    s, target = run.settings, run.folder / "relabelled.jsonl"
    trained = set() if s.reward_model else set(map(_key, pairs.splits.train))
    folded = out_of_fold(run, pairs.splits.train, loss, flip)

    def verdicts(rows: list[Row]) -> list[Row]:
        scored = zip(map(_key, rows), judge(model, rows, s.margin, flip), strict=True)
        return [
            row | folded.get(key, {}) | {"trained_on": key in trained and key not in folded}
            for key, row in scored
        ]

    _write_rows(run, target, pairs.every(), pairs.total, verdicts)
    files = {split_name(s.split): target}
    if named := eval_rows(s, "pairs"):
        name = split_name(s.eval_split) if s.eval_split else "eval"
        files[f"{name}_eval" if name in files else name] = other = (
            run.folder / "relabelled_eval.jsonl"
        )
        _write_rows(run, other, named, None, verdicts)
    sources = [
        Path(n).name if Path(n).is_absolute() else n
        for n in (s.data or "the support desk", s.reward_model or s.model)
    ]
    description = f"Pairs from {sources[0]}, model-labelled by a reward model from {sources[1]}."
    splits = {name: partial(read_jsonl, path) for name, path in files.items()}
    run.write(lambda: save_dataset(run.folder / "relabelled", splits, description))
    return target


def _write_rows(
    run: Run,
    target: Path,
    rows: Iterator[Row],
    total: int | None,
    verdicts: Callable[[list[Row]], list[Row]],
) -> None:
    """Append to a draft, chunk by chunk. Its name holds the model's hash, so no other model's rows are kept."""
    records = [
        json.loads(p.read_bytes())["weights_sha256"]
        for p in sorted(run.folder.glob("training/*.json"))
    ]
    draft = target.with_name(f".{target.stem}.{seed_from(records):x}.draft")
    done = run.write(lambda: _whole_chunks(draft) if run.settings.resume else _empty(draft))
    if done:
        print(f"Resuming after row {done}.")
    rest = islice(rows, done, None)
    with progress_bar(None, "relabelling", total=total, initial=done) as bar:
        while part := list(islice(rest, CHUNK * processes.count())):
            run.write(partial(_append, draft, verdicts(part)))
            bar.update(len(part))
    run.write(lambda: draft.replace(target))


def _empty(draft: Path) -> int:
    draft.write_bytes(b"")
    return 0


def _whole_chunks(draft: Path) -> int:
    """Cut the draft back to its last whole chunk, and count its rows."""
    rows = size = 0
    with draft.open("ab+") as file:
        file.seek(0)
        for number, line in enumerate(iter(file.readline, b""), 1):
            if number % CHUNK == 0 and line.endswith(b"\n"):
                rows, size = number, file.tell()
        file.truncate(size)
    return rows


def _append(draft: Path, rows: list[Row]) -> None:
    try:
        with draft.open("a", encoding="utf-8", newline="\n") as file:
            file.writelines(json.dumps(row, default=str) + "\n" for row in rows)
    except OSError as error:
        raise InputError(
            f"Could not write {draft.parent}: {error}. Make room, then resume."
        ) from error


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


def tally(path: Path) -> dict[str, int]:
    """Counts over a relabelled file. `longer_*` counts pairs whose chosen reply is the longer one."""
    counts = dict.fromkeys(
        (
            "rows",
            "flipped",
            "tied",
            "unreadable",
            "truncated",
            "trained_on",
            "longer_before",
            "longer_after",
        ),
        0,
    )
    for row in read_jsonl(path):
        unreadable, gap = (
            row["score_chosen"] is None,
            len(row["chosen"].strip()) - len(row["rejected"].strip()),
        )
        tied = not unreadable and row["score_chosen"] == row["score_rejected"]
        facts = row | {"rows": 1, "tied": tied, "unreadable": unreadable, "longer_after": gap > 0}
        facts["longer_before"] = gap < 0 if row["flipped"] else gap > 0
        counts = {name: n + facts[name] for name, n in counts.items()}
    return counts
