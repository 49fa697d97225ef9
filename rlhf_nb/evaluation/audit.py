"""`rlhf-nb evaluate`: how well a reward agrees with the labels of preference pairs."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from rlhf_nb import notices
from rlhf_nb.errors import InputError, nearest
from rlhf_nb.evaluation.pairs import doubt_of, length_gaps, wins
from rlhf_nb.evaluation.verdict import interval
from rlhf_nb.records import Row, prompt_key
from rlhf_nb.rewards import Judge, Reward
from rlhf_nb.rewards.calling import FINISHED
from rlhf_nb.training.stage import progress_bar

_GAPS = {  # the chosen reply's length minus the other's, in characters: up to this much
    "over 100 shorter": -101,
    "21 to 100 shorter": -21,
    "within 20": 20,
    "21 to 100 longer": 100,
    "over 100 longer": 10**9,
}
_MOST_GROUPS = 12
_ENOUGH = 30  # readable pairs, where they are under half of all


def chances(
    reward: Reward,
    rows: Sequence[Row],
    these: Sequence[str],
    those: Sequence[str],
    finished: Sequence[Sequence[bool]] = (),
) -> Tensor:
    """For each row, the chance that this reply beats that: σ of the gap in their scores.

    It is NaN where the reward gave none. `finished` says which replies of each side were not cut.
    """
    found = []
    for i in progress_bar(range(0, len(rows), 16), "judging", leave=False):
        part, a, b = rows[i : i + 16], these[i : i + 16], those[i : i + 16]
        prompts = [row["prompt"] for row in part]
        if isinstance(reward, Judge) and reward.compares:
            found.append(reward.prefers(prompts, a, b).double())
        else:
            ends = [each[i : i + 16] for each in finished] or [[True] * len(part)] * 2
            both = [r | {FINISHED: end} for side in ends for r, end in zip(part, side, strict=True)]
            ours, theirs = reward(prompts * 2, [*a, *b], both).double().chunk(2)
            found.append((ours - theirs).sigmoid())
    chance = torch.cat(found)
    if (read := int(chance.isfinite().sum())) < min(len(rows) / 2, _ENOUGH):
        notices.print_counts()
        raise InputError(
            f"The reward {reward.name} gave a readable answer for only {read} of {len(rows)} "
            "pairs, too few for any figure. Try another, or give a judge a longer context."
        )
    return chance


def estimate(values: Tensor, prompts: Sequence[str], share: bool = False) -> dict[str, Any]:
    mean, low, high = interval(values, [*map(prompt_key, prompts)], share=share)
    return {"mean": mean, "ci95": [low, high]}


def check_columns(rows: Sequence[Row], by: Sequence[str]) -> None:
    names = {name for row in rows for name in row}
    for name in (name for name in by if name not in names):
        raise InputError(f"There is no column {name!r}. Did you mean {nearest(name, names)!r}?")


def audit(reward: Reward, rows: Sequence[Row], by: Sequence[str] = ()) -> dict[str, Any]:
    """Accuracy over all pairs and in groups, and calibration. A tie counts as half.

    Pairs without a score are left out. Grades and bare verdicts have no confidence to calibrate.
    """
    # A flipped label is a reward model's own, so a relabelled file is measured by its given ones.
    swap = ({"chosen": r["rejected"], "rejected": r["chosen"]} for r in rows)
    rows = [r | back if r.get("flipped") is True else r for r, back in zip(rows, swap, strict=True)]
    chance = chances(reward, rows, [r["chosen"] for r in rows], [r["rejected"] for r in rows])
    read = chance.isfinite()
    rows, chance = list(compress(rows, read.tolist())), chance[read]
    gaps, prompts = length_gaps(rows), [row["prompt"] for row in rows]
    right, longer = wins(chance - 0.5), wins(gaps).double()
    sure = (chance - 0.5).abs() + 0.5
    varies = len(sure[sure > 0.5].round(decimals=14).unique()) > 1
    confident = reward.gives_chances if isinstance(reward, Judge) else varies

    def group(at: Sequence[int]) -> dict[str, Any]:
        return {
            "pairs": len(at),
            "accuracy": estimate(right[list(at)], [prompts[i] for i in at], share=True),
            "longer_reply": longer[list(at)].mean().item(),
            "confidence": sure[list(at)].mean().item() if confident else None,
        }

    def groups(keys: Sequence[str], order: Sequence[str]) -> dict[str, Any]:
        places = {name: [i for i, key in enumerate(keys) if key == name] for name in order}
        return {name: group(at) for name, at in places.items() if at}

    def by_column(name: str) -> dict[str, Any]:
        values = [str(row.get(name)) for row in rows]
        usual = [value for value, _ in Counter(values).most_common(_MOST_GROUPS)]
        keys = [value if value in usual else "(all others)" for value in values]
        return groups(keys, [*usual, "(all others)"])

    bands = [f"{low}% to {low + 10}%" for low in range(50, 100, 10)]
    by_band = [bands[min(int(10 * p) - 5, 4)] for p in sure.tolist()]
    calibration = groups(by_band, bands) if confident else {}
    misses = (
        b["pairs"] * abs(b["confidence"] - b["accuracy"]["mean"]) for b in calibration.values()
    )
    by_gap = [next(name for name, most in _GAPS.items() if gap <= most) for gap in gaps.tolist()]
    if doubt := doubt_of(right, longer, prompts):
        notices.warn("doubt", doubt)
    return {
        "reward": reward.name,
        **group(range(len(rows))),
        "unreadable": int((~read).sum()),
        "ties": int((chance == 0.5).sum()),
        "gain_over_longer_reply": estimate(right - longer, prompts),
        "by_length_gap": groups(by_gap, list(_GAPS)),
        "by_column": {name: by_column(name) for name in by},
        "calibration": calibration,
        "calibration_error": sum(misses) / len(rows) if confident else None,
    }
