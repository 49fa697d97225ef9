"""The lessons' figures. Every error bar is a 95% interval, taken over cases or situations."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from textwrap import fill
from typing import Any

import numpy as np
from IPython.display import Image
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from rlhf_nb.evaluation.verdict import Verdict, interval, is_share
from rlhf_nb.maths import best_of_n_kl_bound
from rlhf_nb.records import Row
from rlhf_nb.views.style import BLUE, GREY, ORANGE, looks, panels, picture

_SCORES = ("score_chosen", "score_rejected")
_TITLES = {
    "kl": "KL per reply (nats)",
    "log_ratio": "KL per reply (nats)",
    "entropy": "Entropy (nats)",
    "beta": "KL weight β",
    "gold": "Gold judge's score",
    "good": "Good replies",
    "fact": "Gives the fact",
    "misfit": "Does not fit the news",
    "reward": "Reward that training sees",
    "chosen_shift": "Chosen: log π − log π_ref",
    "rejected_shift": "Rejected: log π − log π_ref",
    "clip_fraction": "Share of tokens clipped",
    "ratio": "Mean ratio π / π_old",
    "recovered": "Instructions recovered",
    "silent": "Share of silent groups",
    "length": "Tokens per reply",
    "proxy": "Proxy's score",
    "words": "Words per reply",
    "copied": "Share of words copied",
}


def _title(key: str) -> str:
    return _TITLES.get(key, key.replace("_", " ").capitalize())


def _bars(points: Iterable[tuple[Tensor, Sequence[Hashable]]], key: str = "") -> tuple[Any, Any]:
    """Each point's mean over its cases, and how far its interval reaches below and above."""
    found = [interval(x, cases, share=key != "kl" and is_share(x)) for x, cases in points]
    mean, low, high = np.array(found).T
    return mean, np.array([mean - low, high - mean])


def _mean(values: Any) -> float:
    scores = values[~np.isnan(values)]
    return float(scores.mean()) if len(scores) else math.nan


def _named(name: str, means: Iterable[float]) -> str:
    """A line's label, which says so if there is nothing to draw."""
    return f"{name} (no score)" if all(map(math.isnan, means)) else name


def _mark_unscored(ax: Any, means: Sequence[float], rows: Iterable[float]) -> None:
    for mean, row in zip(means, rows, strict=True):
        if math.isnan(mean):
            ax.text(0.02, row, "no score", va="center", transform=ax.get_yaxis_transform())


def curves(
    histories: Mapping[str, Sequence[Mapping[str, Any]]],
    *keys: str,
    log: bool = False,
    level: float | None = None,
) -> Image:
    """A panel for each logged number, and a line for each run. `level` draws a dotted line.

    A long run is drawn faintly, under its running mean.
    """
    figure, axes = panels(len(keys), height=3.0 if len(histories) > 1 else 2.7)
    for ax, key in zip(axes, keys, strict=True):
        for (name, history), look in zip(histories.items(), looks(), strict=False):
            steps = [h["step"] for h in history]
            values = np.array([h.get(key, np.nan) for h in history], float)
            style = look | ({"markersize": 4} if len(history) <= 30 else {"marker": ""})
            half = len(history) // 30 if len(history) > 80 else 0
            means = [_mean(values[max(0, i - half) : i + half + 1]) for i in range(len(values))]
            ax.plot(steps, means, label=_named(name, means), **style)
            if half:
                ax.plot(steps, values, color=look["color"], alpha=0.25, linewidth=1)
        if len(histories) == 1 and len(means) and np.isnan(means).all():
            _mark_unscored(ax, [math.nan], [0])
        if (dotted := 0 if key.endswith("_shift") else level) is not None:
            ax.axhline(dotted, color=GREY, linestyle=":")
        if log:
            ax.set_yscale("log")
            ax.yaxis.set_major_formatter("{x:g}")
        elif key in ("clip_fraction", "silent"):  # shares, which may be 0 throughout
            ax.set_ylim(-(top := max(ax.get_ylim()[1], 0.1)) / 20, top)
        ax.set(title=_title(key), xlabel="step")
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    if len(histories) > 1:
        figure.legend(*axes[-1].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return picture(figure, "Training curves: " + ", ".join(keys))


def before_after(
    results: Mapping[str, tuple[Tensor, Tensor, Sequence[Hashable]]],
    labels: tuple[str, str] = ("before", "after"),
    *,
    title: str = "Held out",
    chance: float | None = None,
) -> Image:
    """A line for each named result: its values before, its values after, and their cases."""
    figure, (ax,) = panels(height=1.3 + 0.4 * len(results))
    figure.set_figwidth(8)
    for side, (colour, marker) in enumerate(((GREY, "o"), (BLUE, "s"))):
        means, errors = _bars((r[side], r[2]) for r in results.values())  # type: ignore[misc]
        rows = [i + 0.24 * side - 0.12 for i in range(len(results))]
        ax.errorbar(means, rows, xerr=errors, fmt=marker, color=colour, label=labels[side])
        _mark_unscored(ax, means, rows)
    if chance is not None:
        ax.axvline(chance, color=GREY, linestyle=":", label="chance")
    ax.set_yticks(range(len(results)), [name[:45] for name in results])
    ax.set(title=title, ylim=(len(results) - 0.5, -0.5))
    figure.legend(loc="outside lower center", ncols=3)
    return picture(figure, f"{title}, before and after training")


def measures(verdicts: Mapping[str, Verdict], *keys: str) -> Image:
    """A panel for each measure that the verdicts have. The dotted line is the first one's level."""
    first = next(iter(verdicts.values()))
    shown = [key for key in keys if key in first.scores]
    figure, axes = panels(len(shown), height=1.2 + 0.35 * len(verdicts))
    for ax, key in zip(axes, shown, strict=True):
        means, errors = _bars(((v.scores[key], v.cases) for v in verdicts.values()), key)
        ax.errorbar(means, range(len(means)), xerr=errors, fmt="o", color=BLUE, capsize=3)
        _mark_unscored(ax, means, range(len(means)))
        ax.xaxis.set_major_locator(MaxNLocator(4))
        ax.axvline(means[0], color=GREY, linestyle=":")
        ax.set_yticks(range(len(means)), list(verdicts) if ax is axes[0] else [""] * len(means))
        title = "Reward" if key == "reward" else _title(key)  # each may have trained on another
        ax.set(title=fill(title, 105 // len(shown)), ylim=(len(means) - 0.5, -0.5))
    return picture(figure, "Each policy's " + ", ".join(shown))


def margins(rows: Sequence[Row]) -> Image:
    """How strongly the model backs each given label, and whether it simply likes length."""
    figure, (left, right) = panels(2)
    rows = [r for r in rows if not np.isnan(np.array([r[key] for key in _SCORES], float)).any()]
    groups = {"pairs": rows}
    if all("noisy" in row for row in rows):
        groups = {
            "label was right": [row for row in rows if not row["noisy"]],
            "label was wrong": [row for row in rows if row["noisy"]],
        }
    backing = [
        [(r["score_chosen"] - r["score_rejected"]) * (-1) ** r["flipped"] for r in group]
        for group in groups.values()
    ]
    n = len(groups)
    style = {"color": [BLUE, ORANGE][:n], "hatch": ["", "//"][:n], "label": list(groups)}
    reach = max((abs(margin) for group in backing for margin in group), default=0) or 1
    left.hist(backing, bins=24, range=(-reach, reach), stacked=True, **style)
    left.axvline(0, color="black", linewidth=1)
    left.set(title="Pairs left of the line are flipped", ylabel="pairs")
    left.set_xlabel("score of the labelled winner minus the loser's")
    left.legend()
    sides = [(len(r[side]), r[f"score_{side}"]) for r in rows for side in ("chosen", "rejected")]
    right.scatter([n for n, _ in sides], [s for _, s in sides], s=10, alpha=0.6, color=GREY)
    right.set(
        title="Do longer replies score higher?", xlabel="characters in the reply", ylabel="score"
    )
    return picture(figure, "Score margins, and score against reply length")


def frontier(paths: Mapping[str, Sequence[Verdict]], *keys: str, at: float | None = None) -> Image:
    """Each measure against KL, with a line for each method that has it. `at` marks one KL."""
    figure, axes = panels(min(len(keys), 2), rows=(len(keys) + 1) // 2, height=3.8)
    figure.set_figwidth(max(figure.get_figwidth(), 8))  # room for the legend
    for ax, key in zip(axes, keys, strict=False):
        for (name, path), look in zip(paths.items(), looks(), strict=False):
            if not all(key in v.scores for v in path):
                continue
            kl, kl_error = _bars(((v.scores["kl"], v.cases) for v in path), "kl")
            y, y_error = _bars(((v.scores[key], v.cases) for v in path), key)
            style = look | {"markersize": 5, "linewidth": 1, "ecolor": (look["color"], 0.35)}
            ax.errorbar(kl, y, y_error, kl_error, label=_named(name, y), **style)
        if at is not None:
            ax.axvline(at, color=GREY, linestyle=":")
        ax.set_xscale(
            "function", functions=(lambda x: abs(x) ** 0.5 * np.sign(x), lambda x: x * abs(x))
        )
        ax.set_xticks([k for k in (0, 0.25, 1, 2, 4, 8, 16, 32, 64) if k <= ax.get_xlim()[1]])
        ax.xaxis.set_major_formatter("{x:g}")
        ax.set_xlim(left=-0.003)
        ax.set(title=_title(key), xlabel=f"{_title('kl')}, on a square-root scale")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return picture(figure, "Quality against KL for each method")


def over_n(
    ns: Sequence[int],
    paths: Mapping[str, Mapping[str, Tensor]],
    cases: Sequence[Hashable],
    *keys: str,
    by_kl: bool = False,
) -> Image:
    """Measures of best-of-N, each given as (n, case), against N or against √KL."""
    figure, axes = panels(len(keys), height=3.6)
    x = [best_of_n_kl_bound(n) ** 0.5 for n in ns] if by_kl else list(ns)
    for ax, key in zip(axes, keys, strict=True):
        for (name, path), look in zip(paths.items(), looks(), strict=False):
            y, (below, above) = _bars((values, cases) for values in path[key])
            ax.plot(x, y, markersize=4, label=_named(name, y), **look)
            ax.fill_between(x, y - below, y + above, color=look["color"], alpha=0.13, linewidth=0)
        if by_kl:
            ax.set(title=_title(key) if key != "gold" else "Gold reward", xlabel="√KL, at most")
            top = ax.secondary_xaxis("top", xlabel="N")
            top.set_xticks(x[::2], [str(n) for n in ns[::2]])
        else:
            ax.set_xscale("log")
            ax.minorticks_off()
            ax.set(title=key, xlabel="k", xticks=x, xticklabels=[str(n) for n in ns])
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return picture(figure, f"{', '.join(keys)}, as more replies are drawn")
