"""The pair browser and labeller."""

import math
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

import ipywidgets as w

from rlhf_nb.files import read_json, short_name
from rlhf_nb.records import Row, read_rows
from rlhf_nb.records.labels import Labels
from rlhf_nb.views.widgets import _html as h
from rlhf_nb.views.widgets import _panel as ui
from rlhf_nb.views.widgets._pairs import KINDS, ORDERS, Pair, Pairs

_TITLE = "Pair browser"
_PAGE = 4
_TOO_SOON = 0.5  # seconds after a label in which another is a double click, on a pair yet unseen


def _choice(pair: Pair, labelled: Mapping[str, Row]) -> str:
    if not (label := labelled.get(pair.key)):
        return ""
    return "tie" if label.get("label") == "tie" else "A" if label["chosen"] == pair.a else "B"


def _sides(pair: Pair, choice: str, reveal: bool) -> str:
    def corner(score: float | None, chosen: bool) -> str:
        verdict = h.soft("chosen " if chosen else "rejected ")
        return verdict + (h.figure("· score", h.number(score)) if score is not None else "")

    sides = (("A", pair.a, pair.score_a), ("B", pair.b, pair.score_b))
    return h.dialogue(f"{h.soft('Prompt')} <b>{h.text(pair.prompt)}</b>") + h.cards(
        h.card(
            f"Reply {side}" + " ✓ your choice" * (choice == side),
            h.text(reply),
            corner(score, (side == "A") == pair.a_is_chosen) if reveal else "",
            best=choice == side,
        )
        for side, reply, score in sides
    )


def _listing(page: Sequence[Pair], first: int, labelled: Mapping[str, Row], on: int | None) -> str:
    rows = (
        [
            f"{number:,}",
            h.text(pair.prompt, 80),
            h.number(pair.margin, ".3f"),
            "flipped" if pair.flipped else "tied" if pair.margin == 0 else "",
            f"<b>{_choice(pair, labelled)}</b>",
        ]
        for number, pair in enumerate(page, first + 1)
    )
    return h.table(["", "Prompt", "Margin", "Relabelling", "Your label"], rows, on)


def _counts(pairs: Pairs) -> str:
    if pairs.widest is None:
        return f"{pairs.total:,} pairs, without scores."
    return f"{pairs.total:,} pairs: {pairs.flipped:,} flipped and {pairs.tied:,} tied."


def _saved(pair: Pair, choice: str) -> str:
    """What to say after a label. Only now does the model's opinion come out."""
    words = "Saved as a tie." if choice == "tie" else f"Saved: you chose {choice}."
    if pair.score_a is None or pair.score_b is None:
        return words
    if not pair.margin:
        return f"{words} The model scored both alike."
    side = "A" if pair.score_a > pair.score_b else "B"
    return f"{words} The model preferred {side}, by {pair.margin:.3g}."


class _Browser:
    def __init__(self, pairs: Pairs, labels: Labels, first_state: str, credit: str) -> None:
        self.credit, self.said, self.labelled_at = credit, "", -math.inf
        self.pairs, self.labels, self.labelled = pairs, labels, labels.read()
        self.panel = panel = ui.Panel(_TITLE, _counts(pairs), uses_models=False)
        self.shown: Pair | None = None
        self.kind, self.order = w.Dropdown(options=list(KINDS)), w.Dropdown(options=list(ORDERS))
        self.words = w.Text(placeholder="then press Enter", continuous_update=False)
        widest = math.floor(pairs.widest or 0) + 1
        self.margins = w.FloatRangeSlider(
            value=(0, widest), min=0, max=widest, step=0.05, continuous_update=False
        )
        self.margins.disabled = pairs.widest is None
        self.reveal = w.Checkbox(description="Show the verdict", indent=False)
        self.current, self.listing = w.HTML(), w.HTML()
        self.keys = w.Text(placeholder="Keys: a t b, u, p n", layout={"width": "135px"})
        self.keys.observe(self.press, "value")
        names = {"A": "A is better", "tie": "Tie", "B": "B is better"}
        self.choices = [
            panel.button(name, partial(self.label, choice), main=choice != "tie")
            for choice, name in names.items()
        ]
        self.select(pairs.select())
        panel.watch(self.filter, self.kind, self.order, self.words, self.margins)
        panel.watch(self.draw, self.reveal)
        panel.show(
            first_state,
            ui.row(
                ui.field("Show", self.kind),
                ui.field("Order", self.order, 1.3),
                ui.field("Containing", self.words, 1.2),
                ui.field("Margin", self.margins, 2),
            ),
            ui.row(  # above the pair, so that they stay where they are
                *self.choices,
                panel.button("Undo", self.undo),
                self.keys,
                panel.status,
                self.reveal,
                panel.button("Previous", partial(self.move, -1)),
                panel.button("Next", partial(self.move, 1)),
            ),
            self.current,
            panel.message,
            self.listing,
        )

    def filter(self) -> None:
        whole = self.margins.value == (0, self.margins.max)
        wanted = self.kind.value, self.order.value, None if whole else self.margins.value
        words, self.labelled = self.words.value.strip(), self.labels.read()

        def work(unwanted: Event) -> None:
            numbers = self.pairs.select(*wanted, words, self.labelled)
            if not unwanted.is_set():
                self.select(numbers)

        self.panel.submit("Searching…", work)

    def select(self, numbers: Sequence[int]) -> None:
        self.numbers, self.at = numbers, 0
        self.skip_labelled()

    def skip_labelled(self) -> None:
        """Go to the first unlabelled pair from here on. If there is none, stay."""
        ahead = range(self.at, len(self.numbers))
        open_ = (i for i in ahead if self.pairs[self.numbers[i]].key not in self.labelled)
        self.at = next(open_, self.at)
        self.draw()

    def move(self, by: int) -> None:
        self.at = max(min(self.at + by, len(self.numbers) - 1), 0)
        self.draw()

    def press(self, change: Any) -> None:
        """Act on the letter that was just typed into the box of keys."""
        actions = {k: partial(self.label, c) for k, c in (("a", "A"), ("t", "tie"), ("b", "B"))}
        actions |= {
            "u": partial(self.undo),
            "p": partial(self.move, -1),
            "n": partial(self.move, 1),
        }
        if len(change.new) > len(change.old) and (action := actions.get(change.new[-1].lower())):
            self.panel.handler(action)()
        self.keys.value = ""

    def label(self, choice: str) -> None:
        if time.monotonic() - self.labelled_at < _TOO_SOON:
            self.panel.message.value = h.notice(f"{self.said} A second press so soon is ignored.")
        elif pair := self.shown:
            better, worse = (pair.b, pair.a) if choice == "B" else (pair.a, pair.b)
            self.labelled = self.labels.put(pair.prompt, better, worse, tie=choice == "tie")
            self.skip_labelled()
            self.said, self.labelled_at = _saved(pair, choice), time.monotonic()
            self.panel.message.value = h.notice(self.said)

    def undo(self) -> None:
        key, self.labelled = self.labels.undo(self.pairs.number_of)
        number, self.labelled_at = self.pairs.number_of(key) or 0, -math.inf
        if number not in self.numbers:  # the filters would hide it
            self.numbers = [number, *self.numbers]
        self.at = self.numbers.index(number)
        self.draw()
        self.panel.message.value = h.notice("The last label is undone. It was on this pair.")

    def draw(self) -> None:
        first = self.at - self.at % _PAGE
        page = [self.pairs[number] for number in self.numbers[first : first + _PAGE]]
        self.shown = pair = page[self.at - first] if page else None
        for button in self.choices:
            button.disabled = pair is None
        self.current.value = (
            _sides(pair, _choice(pair, self.labelled), self.reveal.value)
            if pair
            else h.notice("No pair matches these filters.")
        )
        table = _listing(page, first, self.labelled, self.at - first) if page else ""
        self.listing.value = (
            table
            + self.credit
            + h.soft(
                f"Matching: {len(self.numbers):,}. "
                f"Labels in {self.labels.path.name}: {len(self.labelled):,}."
            )
        )


def _scorer(pairs: Path | str | list[Row]) -> str:
    """The model whose scores the pairs have, as far as they or their run tell."""
    if isinstance(pairs, list):
        return next((row["scored_by"] for row in pairs if row.get("scored_by")), "")
    run = Path(pairs).absolute().with_name("run.json")
    used = read_json(run).get("settings") if Path(pairs).stem == "relabelled" else None
    return (
        f"reward model ({short_name(used.get('reward_model') or run.with_name('reward_model'))})"
        if used
        else ""
    )


def pair_browser(pairs: Path | str | list[Row], labels: Path) -> None:
    """Browse and label any source of pairs. Lesson 02's `relabelled.jsonl` also has scores.

    Each label is written to `labels` at once, in a form that lesson 02 takes as `data`.
    """
    found = Pairs(pairs if isinstance(pairs, list) else read_rows(pairs, "pairs"))
    page = [found[number] for number in found.select()[:_PAGE]]
    order = "" if found.widest is None else " The least certain come first."
    first_state = (
        f"<div>{h.text(_counts(found) + order)}</div>"
        + _sides(page[0], "", reveal=True)
        + _listing(page, 0, {}, 0)
        + (credit := h.credit(_scorer(pairs)))
    )
    if not ui.shown_headless(_TITLE, first_state):
        _Browser(found, Labels(Path(labels)), first_state, credit)
