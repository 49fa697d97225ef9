"""The methods. Each loop is a generator that takes its formulas as replaceable arguments."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

Formula = Callable[..., Tensor]
Stats = dict[str, Any]  # a step's numbers by name, and optionally `details`: samples to look at
