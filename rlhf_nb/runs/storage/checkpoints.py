"""Checkpoints that are either whole or absent."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlhf_nb.errors import InputError
from rlhf_nb.files import atomic


def checkpoints(folder: Path) -> dict[int, Path]:
    """The checkpoints in one stage's folder, by step, oldest first."""
    return dict(sorted((int(p.name.removeprefix("step-")), p) for p in folder.glob("step-*")))


def save_checkpoint(
    folder: Path,
    step: int,
    weights: dict[str, Any],
    state: dict[str, Any],
    progress: dict[str, Any],
    publish: Callable[[Path], None] | None,
) -> None:
    """Write `step-<n>/`. Older ones keep their weights, and lose the optimiser's larger state."""
    import torch
    from safetensors.torch import save_file

    older = [path for number, path in checkpoints(folder).items() if number < step]
    with atomic(folder / f"step-{step}") as draft:
        draft.mkdir()
        save_file(
            {k: v.detach().cpu().contiguous() for k, v in weights.items()},
            draft / "weights.safetensors",
        )
        torch.save(state, draft / "state.pt")
        (draft / "progress.json").write_text(json.dumps(progress), encoding="utf-8")
        if publish:
            publish(draft)
    for path in older:
        (path / "state.pt").unlink(missing_ok=True)


def load_weights(model: Any, checkpoint: Path) -> None:
    """Put a checkpoint's trained weights into a model built as the saved one was."""
    from safetensors.torch import load_file

    saved = load_file(checkpoint / "weights.safetensors")
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if saved.keys() != trainable.keys():
        raise InputError(f"{checkpoint} holds the weights of a different model.")
    for name, weight in trainable.items():
        weight.data.copy_(saved[name])
