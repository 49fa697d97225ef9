"""Checkpoints that are either whole or absent."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlhf_nb.errors import InputError


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """A path to write a file or folder at. It becomes `target` once it is all on disk."""
    draft, old = (target.with_name(f".{target.name}.{end}") for end in ("partial", "old"))
    _remove(draft)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        for path in (draft, *draft.rglob("*")):
            if path.is_file():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
        if target.is_dir():
            _remove(old)
            target.rename(old)
        draft.replace(target)
        _remove(old)
    except InputError:
        raise
    except Exception as error:  # a full disk is an OSError, a RuntimeError or safetensors' own
        raise InputError(
            f"Could not write {target}: {error}. What was saved before is whole."
        ) from error
    finally:
        _remove(draft)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    """Strict JSON, written atomically. A number that is not finite becomes null."""
    plain = json.loads(json.dumps(content, default=str), parse_constant=lambda _: None)
    with atomic(path) as draft:
        draft.write_text(json.dumps(plain, indent=1), encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    """The file's object, or an empty one if there is no such file."""
    try:
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error}") from error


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
