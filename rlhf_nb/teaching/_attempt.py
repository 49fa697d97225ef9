"""Calling an answer once, and noting what it did.

This file imports nothing from the package, so that grading can run it where the solutions are not.
"""

import copy
from collections.abc import Callable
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
        value = value.detach().clone()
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
    return list(torch.autograd.grad(value, leaves, weights, materialize_grads=True))


def _same(a: Any, b: Any) -> bool:
    if not isinstance(a, Tensor):
        return True
    return a.shape == b.shape and bool(torch.isclose(a, b, 0, 0, equal_nan=True).all())
