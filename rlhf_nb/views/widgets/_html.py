"""The pieces that every widget draws with. Plain text enters a page only through `text`.

Whatever carries data is styled in line, so that it survives where a viewer strips stylesheets.
"""

import math
from collections.abc import Iterable, Sequence
from html import escape

from rlhf_nb.files import short_name
from rlhf_nb.rewards import Reward

UP, DOWN, PLAIN = "0,114,178", "213,94,0", "128,128,128"  # the figures' blue, orange and grey


def text(value: object, limit: int = 20_000) -> str:
    """The value as HTML that shows it literally. Past `limit` characters, its middle is cut."""
    plain = str(value).encode("utf-8", "replace").decode("utf-8")
    if len(plain) > limit:
        plain = f"{plain[: limit // 3]} … {plain[-(2 * limit // 3) :]}"
    # A span around each dollar sign keeps MathJax from pairing two of them.
    return escape(plain).replace("$", "<span>$</span>")


def number(value: float | None, spec: str = ".2f") -> str:
    if value is None or math.isnan(value):
        return "–"
    return format(value, f"{spec[:-3]}z{spec[-3:]}").replace("-", "−").replace("inf", "∞")


def soft(words: object) -> str:
    return f'<span class="soft">{text(words)}</span>'


def said(html: str) -> str:
    """A prompt or reply, with its line breaks kept."""
    return f'<div class="said">{html or soft("(empty)")}</div>'


def credit(reward: Reward | str = "", *models: str, name: str = "") -> str:
    """The line that says, alike in every widget, whose result this is."""
    if isinstance(reward, Reward):
        scorers = ", ".join(dict.fromkeys(map(short_name, reward.models)))
        reward = (name or reward.name) + (scorers and f" ({scorers})")
    parts = {"Reward": reward, "Model": "; ".join(dict.fromkeys(models))}
    words = " · ".join(f"{role}: {who}" for role, who in parts.items() if who)
    return f'<div class="credit">{soft(words)}</div>'


def dialogue(html: str) -> str:
    """A prompt. A long one opens at its end, where the last question is."""
    return f'<div class="said end"><div>{html}</div></div>'


def notice(words: object, kind: str = "") -> str:
    role = "alert" if kind == "error" else "status"
    return f'<div class="notice {kind}" role="{role}">{text(words, 1500)}</div>'


def card(name: str, body: str, corner: str = "", foot: str = "", *, best: bool = False) -> str:
    head = f'<div class="spread"><b>{text(name)}</b> <span>{corner}</span></div>'
    foot = foot and f'<div class="spread">{foot}</div>'
    return f'<div class="card{" best" * best}">{head}{said(body)}{foot}</div>'


def cards(parts: Iterable[str]) -> str:
    return f'<div class="cards">{"".join(parts)}</div>'


def figure(name: str, value: str) -> str:
    """A named number."""
    return f'<span class="number">{soft(name)} <b>{value}</b></span> '


def table(header: Sequence[str], rows: Iterable[Sequence[str]], on: int | None = None) -> str:
    """`header` is plain text, and `rows` hold HTML. The row `on` is highlighted."""
    head = "".join(f"<th>{text(name)}</th>" for name in header)
    body = "".join(
        ('<tr class="on">' if i == on else "<tr>") + "".join(f"<td>{c}</td>" for c in row) + "</tr>"
        for i, row in enumerate(rows)
    )
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def bar(share: float, label: str, colour: str = UP, width: int = 110) -> str:
    """A bar that fills `share` of its width, then its label."""
    filled = round(width * min(max(share, 0), 1))
    parts = "".join(
        f'<span style="display:inline-block;height:9px;width:{size}px;background-color:{fill}">'
        "</span>"
        for size, fill in ((filled, f"rgb({colour})"), (width - filled, f"rgba({PLAIN},0.15)"))
    )
    return f'<span class="number">{parts}  {label}</span>'


def signed_bar(value: float, scale: float, width: int = 70) -> str:
    return bar(abs(value) / scale, number(value, "+.2f"), UP if value >= 0 else DOWN, width)


def tint(value: float, scale: float) -> str:
    """Blue above zero and orange below, faint enough to read text on in either theme."""
    return f"rgba({UP if value >= 0 else DOWN},{0.6 * min(abs(value) / scale, 1):.2f})"


def tinted(pieces: Sequence[str], values: Sequence[float | None], scale: float) -> str:
    """Each piece on its colour, with its value as a tooltip. Negative ones are also underlined."""

    def one(piece: str, value: float) -> str:
        line = ";text-decoration:underline" if value < -0.1 * scale else ""
        style, title = f"background-color:{tint(value, scale)}{line}", number(value, "+.3f")
        word = piece.lstrip(" ") or piece
        gap = piece.removesuffix(word)
        return f'{gap}<span class="word" style="{style}" title="{title}">{text(word)}</span>'

    return "".join(one(piece, value or 0.0) for piece, value in zip(pieces, values, strict=True))


def legend(scale: float, meaning: str) -> str:
    ends = [f"\xa0{number(value, '+.2f')}\xa0" for value in (-scale, scale)]
    return f'<div class="soft">{tinted(ends, [-scale, scale], scale)} {text(meaning)}</div>'


def largest(values: Iterable[float | None]) -> float:
    """A scale for these values. It is at least 0.01, so that rounding errors get no colour."""
    return max([0.01, *(abs(value or 0.0) for value in values)])
