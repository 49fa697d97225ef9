"""A file of preference labels that is whole and up to date after every click.

Each line has `format` (1), `prompt`, `chosen`, `rejected` and `label`, which is `chosen` or `tie`.
So `read_rows(path, "pairs")` reads it, and counts the ties that it leaves out.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from rlhf_nb.errors import InputError, explained
from rlhf_nb.records._reading import read_jsonl
from rlhf_nb.records._splits import Row
from rlhf_nb.records._writing import write_jsonl

_FORMAT = 1


def pair_key(prompt: str, one: str, other: str) -> str:
    """A pair's name, the same whichever reply comes first."""
    texts = json.dumps([prompt, *sorted([one, other])])
    return hashlib.sha256(texts.encode("ascii")).hexdigest()[:24]


class Labels:
    """One label for each pair, oldest first.

    Every change reads the file afresh under a lock, so several kernels can label into it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._changes: list[tuple[str, Row | None]] = []  # each pair, and the label it had before

    def read(self) -> dict[str, Row]:
        """The labels by `pair_key`. A file that holds anything else is refused, never replaced."""
        labels = {}
        for number, row in enumerate(read_jsonl(self.path) if self.path.is_file() else (), 1):
            texts = [row.get(name) for name in ("prompt", "chosen", "rejected")]
            if isinstance(row.get("format"), int) and row["format"] > _FORMAT:
                raise InputError(f"{self.path} was written by a newer rlhf-nb. Upgrade to open it.")
            if "label" not in row or not all(isinstance(text, str) for text in texts):
                raise InputError(
                    f"Row {number} of {self.path} is no label: it needs prompt, chosen, rejected "
                    "and label. Mend it, or keep labels in another file."
                )
            labels[pair_key(*map(str, texts))] = row
        return labels

    def put(self, prompt: str, chosen: str, rejected: str, *, tie: bool = False) -> dict[str, Row]:
        """Save a label in place of any that the pair had, and return them all."""
        key, texts = pair_key(prompt, chosen, rejected), {"chosen": chosen, "rejected": rejected}
        with self._editing() as labels:
            before = labels.pop(key, None)
            labels[key] = {"format": _FORMAT, "prompt": prompt, **texts}
            labels[key]["label"] = "tie" if tie else "chosen"
        self._changes.append((key, before))
        return labels

    def undo(self, ours: Callable[[str], object] = bool) -> tuple[str, dict[str, Row]]:
        """Take back the last change or, after a restart, the last label whose key is `ours`.

        Returns that pair's key, and all the labels.
        """
        with self._editing() as labels:
            last = next((key for key in reversed(labels) if ours(key)), "")
            if not (self._changes or last):
                raise InputError("There is no label to undo among these pairs.")
            key, before = self._changes[-1] if self._changes else (last, None)
            labels.pop(key, None)
            if before:
                labels[key] = before
        del self._changes[-1:]
        return key, labels

    @contextmanager
    def _editing(self) -> Iterator[dict[str, Row]]:
        with explained(f"Nothing was saved: {self.path} cannot be written", OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_name(f".{self.path.name}.lock"), timeout=5):
                labels = self.read()
                yield labels
                write_jsonl(self.path, labels.values())
