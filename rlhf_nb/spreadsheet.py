"""CSV files that are safe to open in a spreadsheet."""

import csv
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rlhf_nb.files import replacing

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def write_table(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """A UTF-8 table of `inert` cells, with a column for every name in any row."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    with (
        replacing(path) as draft,
        draft.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(inert, names))
        writer.writerows([inert(row.get(name)) for name in names] for row in rows)


def inert(value: Any) -> Any:
    """A spreadsheet runs text that starts with = + - or @, but not after an apostrophe."""
    if isinstance(value, str) and not _NUMBER.fullmatch(value):
        # Spreadsheets skip leading blanks, and some read full-width signs as ASCII ones.
        first = next((c for c in value if c.isprintable() and not c.isspace()), "")
        if unicodedata.normalize("NFKC", first) in [*"=+-@"] or value.startswith(("\t", "\r")):
            return "'" + value
    return value
