"""Calling an answer once, and noting what it did.

This file imports nothing from the package, so that grading can run it where the solutions are not.
"""

import copy
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Attempt = dict[str, Any]  # `error` or `blank`; or else `value`, `altered` and `gradients`


def attempt(
    function: Callable[..., Any],
    arguments: dict[str, Any],
    keywords: dict[str, Any],
    differentiate: list[str],
) -> Attempt:
    """Call it as the training loops do: `arguments` by position, `keywords` by name."""
    given = copy.deepcopy(arguments)
    leaves = [given[name].requires_grad_() for name in differentiate]
    given |= {name: given[name].clone() for name in differentiate}  # a leaf cannot be altered
    try:
        with torch.enable_grad():
            value = function(*given.values(), **keywords)
            gradients = _gradients(value, leaves)
        altered = [name for name in given if not _same(given[name], arguments[name])]
    except NotImplementedError:
        return {"blank": True}
    except (Exception, SystemExit) as error:
        return {"error": f"{type(error).__name__}: {error}"[:500]}
    if isinstance(value, Tensor):
        value = value.detach().to_dense().as_subclass(Tensor).clone()
    elif isinstance(value, int | float):
        value = float(value)
    elif value is not None:
        value = type(value).__name__
    return {"value": value, "altered": altered, "gradients": gradients}


def _gradients(value: Any, leaves: list[Tensor]) -> list[Tensor]:
    if not (leaves and isinstance(value, Tensor) and value.requires_grad):
        return [torch.zeros_like(leaf) for leaf in leaves]
    # Unequal weights, so that errors in two entries cannot cancel.
    weights = torch.linspace(1, 2, value.numel()).view(value.shape).to(value)
    return list(torch.autograd.grad((weights * value).sum(), leaves, materialize_grads=True))


def _same(a: Any, b: Any) -> bool:
    if not isinstance(a, Tensor):
        return True
    return a.shape == b.shape and bool(torch.isclose(a, b, 0, 0, equal_nan=True).all())


def _work_through(folder: Path) -> None:
    """The grader's child process: leave `<name>.pt` for each answer in `answers.pt`, in order."""
    sys.modules["rlhf_nb"] = None  # type: ignore[assignment]  # importing it now fails
    answers = torch.load(folder / "answers.pt", weights_only=True)
    (folder / "ready").touch()
    for name, (statements, calls) in answers.items():
        namespace: dict[str, Any] = {"torch": torch, "__name__": "answer"}
        for statement in statements:
            # Lines that try the answer out may need the rest of the lesson. They do not count.
            with suppress(Exception, SystemExit):
                exec(statement, namespace)
        if f"my_{name}" in namespace:
            attempts = [attempt(namespace[f"my_{name}"], *call) for call in calls]
        else:
            attempts = [{"error": f"NameError: my_{name} could not be defined"}] * len(calls)
        torch.save(attempts, folder / "draft")
        (folder / "draft").replace(folder / f"{name}.pt")


if __name__ == "__main__":
    _work_through(Path(sys.argv[1]))
