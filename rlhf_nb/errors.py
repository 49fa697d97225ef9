"""The one error that the package raises for input a user can correct."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A setting, file, model or reward is unusable. The message names the cause and the remedy."""


def nearest(name: str, valid: Iterable[str]) -> str:
    """The valid name most like `name`, for "did you mean" messages."""
    return get_close_matches(name, list(valid), n=1, cutoff=0)[0]
