"""Files that are either whole or absent."""

import json
import os
import shutil
from collections.abc import Iterator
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
    write_text(path, json.dumps(plain, indent=1))


def read_json(path: Path) -> dict[str, Any]:
    """The file's object, or an empty one if there is no such file."""
    try:
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error}") from error


def write_text(path: Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="replace", newline="")
