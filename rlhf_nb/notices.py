"""What a run has to tell its user. Each thing is said once, and is kept in `metrics.json`."""

import sys
from typing import Any

warnings: dict[str, str] = {}  # by kind
notes: dict[str, str] = {}
rewards: dict[str, dict[str, Any]] = {}  # what each reward has counted, by its name


def warn(kind: str, text: str) -> None:
    """Something that may make the result worthless, with its remedy."""
    if kind not in warnings:
        warnings[kind] = text
        print(f"\nWarning: {text}", file=sys.stderr, flush=True)


def note(text: str) -> None:
    """A choice that was made for the user."""
    if text not in notes:
        print(notes.setdefault(text, text))


def clear() -> None:
    for said in (warnings, notes, rewards):
        said.clear()


def kept() -> dict[str, Any]:
    return {"warnings": [*warnings.values()], "notes": [*notes], "rewards": dict(rewards)}


def print_counts() -> None:
    for name, counts in rewards.items():
        spelt = (f"{what.replace('_', ' ')} {round(count, 2)}" for what, count in counts.items())
        print(f"{name}: {', '.join(spelt)}")
