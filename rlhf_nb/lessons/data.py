from typing import Any

from rlhf_nb.runs.lessons.schema import OnTheDesk, Training
from rlhf_nb.tasks import splits
from rlhf_nb.tasks.cases import desk_splits


def load_splits(
    s: Training,
    need: Any,
    own: splits.Splits | None = None,
    *,
    key: str = "prompt",
    limit: int | None = None,
    validate: bool = True,
) -> splits.Splits:
    own = own or (desk_splits(s.desk, s.rehearse) if isinstance(s, OnTheDesk) else desk_splits())
    return splits.load_splits(s, need, own, key=key, limit=limit, validate=validate)
