"""Tables in which every cell shows as the text it holds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from torch import Tensor


def _text(value: Any) -> str:
    value = value.item() if isinstance(value, Tensor) else value
    if isinstance(value, float) and math.isnan(value):
        return "no score"
    if isinstance(value, float):
        return f"{value + 0.0:.2f}" if abs(value) >= 0.01 or value == 0 else f"{value:.1g}"
    text = "" if value is None else str(value)
    return text if len(text) <= 400 else f"{text[:100]} … {text[-297:]}"


@dataclass
class Table:
    """A row for each mapping, and a column for each key."""

    rows: Sequence[Mapping[str, Any]]

    @classmethod
    def of(cls, **columns: Any) -> "Table":
        """From columns of equal length."""
        rows = zip(*columns.values(), strict=True)
        return cls([dict(zip(columns, row, strict=True)) for row in rows])

    @classmethod
    def named(cls, rows: Mapping[str, Mapping[str, Any]]) -> "Table":
        """From rows with names, which become the first column."""
        return cls([{"": name, **row} for name, row in rows.items()])

    def _cells(self) -> list[list[str]]:
        keys = list(dict.fromkeys(key for row in self.rows for key in row))
        header = [key.replace("_", " ") for key in keys]
        return [header, *([_text(row.get(key)) for key in keys] for row in self.rows)]

    def __repr__(self) -> str:
        return "\n".join(" | ".join(cells) for cells in self._cells())

    def _repr_html_(self) -> str:
        def line(tag: str, cells: list[str]) -> str:
            # A span around each dollar sign keeps MathJax from pairing two of them.
            safe = (escape(cell).replace("$", "<span>$</span>") for cell in cells)
            style = "text-align:left;vertical-align:top;white-space:pre-wrap"
            return "<tr>" + "".join(f'<{tag} style="{style}">{c}</{tag}>' for c in safe) + "</tr>"

        header, *body = self._cells()
        rows = "".join(line("td", cells) for cells in body)
        return (
            '<table class="tex2jax_ignore mathjax_ignore" style="margin-left:0;table-layout:auto">'
            f"<thead>{line('th', header)}</thead><tbody>{rows}</tbody></table>"
        )


def with_interval(found: Sequence[float], sign: str = "") -> str:
    """A mean and the two ends of its interval, as text. `sign` is "+" for a difference."""
    if math.isnan(found[0]):
        return "no score"
    mean, low, high = (f"{number:{sign}.2f}" for number in found)
    return f"{mean} (too few cases)" if math.isnan(found[1]) else f"{mean} ({low} to {high})"


def headline_table(headline: Mapping[str, Any]) -> Table:
    stored = (headline["before"], headline["after"], *headline["gain_ci95"])
    before, after, low, high = (math.nan if value is None else value for value in stored)
    gain = with_interval((after - before, low, high), "+")
    row = {"held out": headline["name"], "before": before, "after": after}
    kind = "gain" if headline.get("independent", True) else "change"
    return Table([row | {f"{kind} (95% interval)": gain, "cases": headline["cases"]}])


def verdicts_table(verdicts: Mapping[str, Any]) -> Table:
    """Each policy's mean under every measure, with the opening and ending that it uses most."""
    rows = {name: verdict.summary() for name, verdict in verdicts.items()}
    for name, row in rows.items():
        row |= {key: '{1:.2f} "{0}"'.format(*x) for key, x in verdicts[name].commonest().items()}
        for key in ("copied", "reward_model", *(["gold"] if "good" in row else [])):
            row.pop(key, None)
    return Table.named(rows)


def replies_table(verdicts: Mapping[str, Any], count: int = 6) -> Table:
    """The policies' replies to the same prompts, which are evenly spaced, not picked."""
    prompts = next(iter(verdicts.values())).samples.prompts
    spaced = range(0, len(prompts), max(1, len(prompts) // count))[:count]
    return Table(
        [
            {"prompt": prompts[i].strip()} | {n: v.samples[i].reply for n, v in verdicts.items()}
            for i in spaced
        ]
    )
