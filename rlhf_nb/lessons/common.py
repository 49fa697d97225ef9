import dataclasses
from typing import Any, TypeVar

from rlhf_nb.models import Loading
from rlhf_nb.recipes import headline, steps_for

T = TypeVar("T")


def from_settings(kind: type[T], settings: Any, **given: Any) -> T:
    """A dataclass, filled with the settings that have the names of its fields."""
    names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{k: v for k, v in settings if k in names} | given)


def loading(settings: Any, **given: Any) -> Loading:
    return from_settings(Loading, settings, **given)
