"""One case: check that both sides agree, then time them in turn."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean, median
from typing import Any

from benchmarks.cases import TARGETS

TOLERANCE = 2e-3  # float32 sums in another order differ by far less; a wrong mask by far more
Numbers = dict[str, list[float]]


class Disagreement(Exception):
    """The two sides do not compute the same thing, so their times cannot be compared."""


def largest_difference(ours: Numbers, peer: Numbers) -> float:
    """Raises unless both sides give the same numbers under the same names."""
    if not ours or ours.keys() != peer.keys():
        raise Disagreement(f"Ours gives {sorted(ours)}, and the peer {sorted(peer)}.")
    largest = 0.0
    for name, values in ours.items():
        if not any(values) or len(values) != len(peer[name]):
            raise Disagreement(f"{name}: the values are all zero, or differ in number.")
        for a, b in zip(values, peer[name], strict=True):
            if not abs(a - b) <= TOLERANCE:  # which NaN fails too
                raise Disagreement(f"{name}: ours gives {a}, and the peer {b}.")
            largest = max(largest, abs(a - b))
    return largest


def compare(case: str, tiny: bool, repeats: int, growth: bool, device: str) -> dict[str, Any]:
    """Each side has a process to itself, so neither inherits the other's memory or imports."""
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, spawn) as ours,
        ProcessPoolExecutor(1, spawn) as peer,
    ):
        workers = {"ours": ours, "peer": peer}

        def ask(side: str, job: str, *arguments: Any) -> Any:
            return workers[side].submit(_do, job, *arguments).result()

        facts = {s: ask(s, "load", case, s, tiny, Path(scratch), device) for s in workers}
        difference = largest_difference(ask("ours", "check"), ask("peer", "check"))
        runs: dict[str, list[dict[str, float]]] = {side: [] for side in workers}
        rates = []
        for number in range(repeats):
            rates.append(ask("ours", "matmul_gflops"))
            for side in workers:
                runs[side].append(ask(side, "time_run", number))
                print(f"  {case}, {side}: {runs[side][-1]['seconds']:.2f} s", flush=True)
        result = _figures(runs["ours"], runs["peer"], ask("ours", "operations"), median(rates))
        tokens, peer_tokens = result["ours_tokens"], result["peer_tokens"]
        if abs(tokens - peer_tokens) > facts["ours"].pop("slack") * peer_tokens:
            raise Disagreement(f"Ours worked on {tokens} tokens, and the peer on {peer_tokens}.")
        if growth:
            result["growth"] = ask("ours", "growth")
    must, goal = TARGETS[case]
    about = facts["ours"] | {"peer": facts["peer"]["tool"], "largest_difference": difference}
    return result | {"must": must, "goal": goal} | about


def _do(job: str, *arguments: Any) -> Any:
    from benchmarks import worker  # only here, so that the parent never imports torch

    return getattr(worker, job)(*arguments)


def _figures(
    ours: list[dict[str, float]], peer: list[dict[str, float]], operations: int | None, rate: float
) -> dict[str, Any]:
    ours_s, peer_s = (median(run["seconds"] for run in runs) for runs in (ours, peer))
    figures: dict[str, Any] = {
        "ours_s": ours_s,
        "peer_s": peer_s,
        "ratio": peer_s / ours_s,
        "peak_mb": max(run["peak_mb"] for run in ours),
        "peer_peak_mb": max(run["peak_mb"] for run in peer),
        "matmul_gflops": rate,
    }
    if operations is not None:
        reached = operations / ours_s / 1e9
        figures |= {"ours_gflops": reached, "matmul_share": reached / rate}
    for side, runs, seconds in (("ours", ours, ours_s), ("peer", peer, peer_s)):
        tokens = fmean(run["tokens"] for run in runs)
        figures[f"{side}_runs_s"] = [run["seconds"] for run in runs]
        figures[f"{side}_tokens"] = tokens
        figures[f"{side}_tokens_per_s"] = tokens / seconds
    return figures
