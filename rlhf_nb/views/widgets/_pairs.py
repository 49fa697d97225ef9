"""Preference pairs to filter and page through, kept on disk however many there are."""

import math
import sqlite3
import threading
import weakref
from array import array
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from rlhf_nb.records import Row
from rlhf_nb.records.labels import pair_key

KINDS = {"All pairs": "1", "Flipped": "flipped", "Tied": "margin = 0", "Labelled": "labelled(key)"}
ORDERS = {
    "Least certain first": "margin IS NULL, margin, rowid",
    "Most certain first": "margin DESC, rowid",
    "As in the file": "rowid",
}


class Pair(NamedTuple):
    """Which reply is A follows from the texts alone, so it gives no label or score away."""

    key: str
    margin: float | None
    flipped: bool
    a_is_chosen: bool
    score_a: float | None
    score_b: float | None
    prompt: str
    a: str
    b: str


def _score(value: Any) -> float | None:
    with suppress(TypeError, ValueError):
        return float(value) if math.isfinite(float(value)) else None
    return None


def _pair(row: Row) -> Pair:
    prompt, chosen, rejected = (
        row[name].encode("utf-8", "replace").decode("utf-8")
        for name in ("prompt", "chosen", "rejected")
    )
    key = pair_key(prompt, chosen, rejected)
    a, b = sorted([chosen, rejected], reverse=int(key, 16) % 2 == 1)
    high, low = _score(row.get("score_chosen")), _score(row.get("score_rejected"))
    margin = None if high is None or low is None else abs(high - low)
    flipped = str(row.get("flipped")).lower() == "true"  # a table holds it as text
    scores = (high, low) if a == chosen else (low, high)
    return Pair(key, margin, flipped, a == chosen, *scores, prompt, a, b)


class Pairs:
    """A snapshot in a temporary database, so it outlasts a rerun that moves the file."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._db, self._lock = sqlite3.connect("", check_same_thread=False), threading.Lock()
        weakref.finalize(self, self._db.close)
        slots = ", ".join("?" * len(Pair._fields))
        with self._db:
            self._db.execute(f"CREATE TABLE pairs ({', '.join(Pair._fields)})")
            self._db.executemany(f"INSERT INTO pairs VALUES ({slots})", map(_pair, rows))
            self._db.execute("CREATE INDEX by_key ON pairs (key)")
        self._db.create_function("folded", 1, str.casefold)  # SQLite's own knows only ASCII
        self.total, self.flipped, self.tied, self.widest = self._db.execute(
            "SELECT count(*), sum(flipped), count(CASE WHEN margin = 0 THEN 1 END), max(margin) "
            "FROM pairs"
        ).fetchone()

    def __getitem__(self, number: int) -> Pair:
        with self._lock:
            found = self._db.execute("SELECT * FROM pairs WHERE rowid = ?", [number])
            return Pair(*found.fetchone())

    def number_of(self, key: str) -> int | None:
        with self._lock:
            found = self._db.execute("SELECT rowid FROM pairs WHERE key = ?", [key]).fetchone()
        return found and int(found[0])

    def select(
        self,
        kind: str = "All pairs",
        order: str = "Least certain first",
        margins: tuple[float, float] | None = None,
        words: str = "",
        labelled: Collection[str] = (),
    ) -> "array[int]":
        """The numbers of the matching pairs, in order. `words` is plain text, in any case."""
        tests: list[str] = [KINDS[kind]]
        values: list[Any] = []
        if margins:
            tests.append("margin BETWEEN ? AND ?")
            values += margins
        if words:
            tests.append("instr(folded(prompt || char(10) || a || char(10) || b), ?)")
            values.append(words.casefold())
        query = f"SELECT rowid FROM pairs WHERE {' AND '.join(tests)} ORDER BY {ORDERS[order]}"
        with self._lock:
            self._db.create_function("labelled", 1, labelled.__contains__)
            return array("q", (number for (number,) in self._db.execute(query, values)))
