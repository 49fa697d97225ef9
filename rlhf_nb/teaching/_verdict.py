"""From what an answer did to what the learner is told."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf_nb.teaching._attempt import Attempt, attempt
from rlhf_nb.teaching._exercise import Case, Exercise

PASSED, FAILED, UNATTEMPTED, TIMED_OUT = "passed", "failed", "unattempted", "timed out"


@dataclass(frozen=True)
class Verdict:
    status: str
    reason: str = ""
    example: str = ""  # a failing input, with both results


def judge(
    exercise: Exercise, cases: Sequence[tuple[Case, str]], attempts: Sequence[Attempt]
) -> Verdict:
    """Compare an answer's attempts with the solution's, and explain the first that differs."""
    if all("blank" in tried for tried in attempts):
        return Verdict(UNATTEMPTED)
    for (case, advice), tried in zip(cases, attempts, strict=True):
        right = attempt(exercise.solution, *exercise.call(case))
        reason = _wrong_kind(tried, right["value"])
        if reason:
            reason = f"{reason} {advice}".strip()
        elif tried["altered"]:
            reason = (
                f"It alters its input `{tried['altered'][0]}`, which the caller still needs. "
                "Avoid `+=`, `*=` and assignment into an argument, or `.clone()` it first."
            )
        elif not _close(tried["value"], right["value"]):
            reason = _likely_mistake(exercise, cases, attempts) or advice
            reason = reason or _wrong_numbers(tried["value"], right["value"])
        elif not all(map(_close, tried["gradients"], right["gradients"])):
            reason = (
                "The value is right but its gradient is not, so training would go wrong. Look for "
                "`.detach()`, `.item()` or `torch.tensor(...)`, which cut the graph, and for an "
                "infinity in the branch that a `where` drops."
            )
        if reason:
            return Verdict(FAILED, reason, _example(case, tried, right["value"]))
    return Verdict(PASSED)


def _wrong_kind(tried: Attempt, right: Any) -> str:
    if "value" not in tried:
        return f"It raised {tried.get('error', 'NotImplementedError')}."
    value = tried["value"]
    if value is None:
        return "It returns nothing. Is a `return` missing?"
    if not isinstance(right, Tensor):
        return "" if isinstance(value, float) else "It must return a plain Python number."
    if not isinstance(value, Tensor):
        return f"It must return a tensor, not a {value if isinstance(value, str) else 'number'}."
    if value.shape != right.shape:
        wanted = f"shape {tuple(right.shape)}" if right.dim() else "a single number"
        return f"It returns shape {tuple(value.shape)}, but must return {wanted}."
    if value.dtype != right.dtype:
        return f"It returns {value.dtype}, but must return {right.dtype}."
    if value.device != right.device:
        return f"Its result is on {value.device}, but its inputs are on {right.device}."
    return ""


def _close(a: Any, b: Any) -> bool:
    if not isinstance(a, Tensor | float) or not isinstance(b, Tensor | float):
        return False
    a, b = (torch.as_tensor(x).cpu().double() for x in (a, b))
    return a.shape == b.shape and torch.allclose(a, b, rtol=1e-4, atol=2e-5)


def _likely_mistake(
    exercise: Exercise, cases: Sequence[tuple[Case, str]], attempts: Sequence[Attempt]
) -> str:
    """The known wrong answer that this one agrees with, on every input but the extreme ones."""
    usual = list(zip(cases, attempts, strict=True))[: -len(exercise.edges) or None]

    def agrees(function: Callable[..., Any]) -> bool:
        return all(
            _close(tried.get("value"), attempt(function, *exercise.call(case)).get("value"))
            for (case, _), tried in usual
        )

    if agrees(exercise.solution):
        return ""
    if agrees(lambda *args, **kwargs: -exercise.solution(*args, **kwargs)):
        return "The sign is wrong: your result is exactly minus the right one."
    return next((said for said, wrong in exercise.mistakes.items() if agrees(wrong)), "")


def _wrong_numbers(value: Any, right: Any) -> str:
    if not torch.as_tensor(value).isfinite().all():
        return "The result holds an infinity or NaN. Look at each `log` and each division."
    if isinstance(right, Tensor) and right.dim() == 2 and _close(value[:, -1], right[:, -1]):
        return "The last column is right and earlier ones are not. Is an index off by one?"
    return "The numbers differ. Work this example by hand, one term of the formula at a time."


def _example(case: Case, tried: Attempt, right: Any) -> str:
    shown = case | {"expected": right} | ({"yours": tried["value"]} if "value" in tried else {})
    return "\n".join(f"{name} = {_literal(value, len(name) + 3)}" for name, value in shown.items())


def _literal(value: Any, indent: int) -> str:
    """Code to paste. Through NumPy, since lessons turn down the digits that torch prints."""
    if not isinstance(value, Tensor):
        return f"{value:.6g}" if isinstance(value, float) else repr(value)
    array = (value.cpu().double() if value.is_floating_point() else value).numpy(force=True)
    margin = " " * (indent + len("torch.tensor("))
    options: Case = {"precision": 4, "suppress_small": True, "threshold": 100}
    return f"torch.tensor({np.array2string(array, 120, separator=', ', prefix=margin, **options)})"
