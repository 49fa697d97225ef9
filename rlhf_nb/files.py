"""Files that are either whole or absent."""

import glob
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rlhf_nb.errors import explained

_PACKAGE = Path(__file__).resolve().parent
# The notebooks, data and docs. A wheel carries them inside the package; a checkout, alongside.
ORIGINAL = _PACKAGE / "_course" if (_PACKAGE / "_course").is_dir() else _PACKAGE.parent


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A path to write a file or folder at. It becomes `target` once it is all on disk.

    Each writer has a draft of its own, and errors pass through as they are.
    """
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    old = draft.with_suffix(".old")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        for path in (draft, *draft.rglob("*")):
            if path.is_file():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
        if draft.is_dir() and target.is_dir():
            target.rename(old)
        draft.replace(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        remove(old)
        remove(draft)


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """`replacing` for a target with one writer: clears dead drafts, and explains a failure."""
    # A full disk is an OSError, a RuntimeError or safetensors' own.
    with explained(
        f"Could not write {target}", Exception, remedy="What was saved before is whole."
    ):
        drafts = target.parent.glob(f".{glob.escape(target.name)}.????????.partial")
        for dead in drafts:
            remove(dead)
        with replacing(target) as draft:
            yield draft


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def follow_umask(folder: Path) -> None:
    """safetensors lets only the owner read its files, so a server of another user could not."""
    for file in folder.rglob("*.safetensors"):
        file.chmod(folder.stat().st_mode & 0o666)


def write_json(path: Path, content: Any) -> None:
    """Strict JSON, written atomically. A number that is not finite becomes null."""
    plain = json.loads(json.dumps(content, default=str), parse_constant=lambda _: None)
    write_text(path, json.dumps(plain, indent=1))


def read_json(path: Path) -> dict[str, Any]:
    """The file's object, or an empty one if there is no such file."""
    absent = suppress(FileNotFoundError, NotADirectoryError)
    with absent, explained(f"{path} is damaged", ValueError, TypeError):
        return dict(json.loads(path.read_text(encoding="utf-8")))
    return {}


def write_text(path: Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="replace", newline="")


def fingerprint(path: Path) -> str:
    """A short hash of a file, a model or a saved dataset. Files over 64 MB are sampled."""
    digest = hashlib.sha256()
    files = [*path.iterdir(), *path.glob("*/data-*.arrow")] if path.is_dir() else [path]
    for file in sorted(p for p in files if p.is_file() and p.name != "used_by.txt"):
        size = file.stat().st_size
        digest.update(str(size).encode())
        with file.open("rb") as stream:
            for start in range(0, size, max(size // 64, 2**20)):
                stream.seek(start)
                digest.update(stream.read(2**20))
    return digest.hexdigest()[:16]


def without_function(spec: str) -> str:
    """The file of `file.py:function`; anything else as it is."""
    return re.sub(r"(?<=\.py):\w+$", "", spec)


def public_name(source: str) -> str:
    """A Hub id as it is, and a local path without its folders, which are nobody else's business."""
    return Path(source).name if Path(source).is_absolute() else source


def public_setting(value: object) -> object:
    """`public_name` of a setting's source, or of each of its sources."""
    if isinstance(value, list):
        return ", ".join(map(public_name, value))
    return public_name(value) if isinstance(value, str) else value


def short_name(source: str | Path) -> str:
    """`public_name`, but a run's model comes with its run: `ppo/warm_start`."""
    path = Path(source)
    in_run = path.is_absolute() and path.with_name("run.json").is_file()
    return f"{path.parent.name}/{path.name}" if in_run else public_name(str(source))
