"""Files: written whole or not at all, and read in the encoding that they were saved in."""

import glob
import json
import math
import os
import shutil
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from charset_normalizer import from_bytes

from rlhf_nb.errors import InputError

_BLOCK = 1 << 18
# Without a byte-order mark, statistics take short texts for Chinese in the other byte order.
_BY_FIRST_ZERO = {0: ["utf_16_be", "utf_32_be", "utf_32"], 1: ["utf_16_le", "utf_32_le"]}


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
        _remove(old)
        _remove(draft)


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """`replacing` for a target with one writer: clears dead drafts, and explains a failure."""
    try:
        for dead in target.parent.glob(f".{glob.escape(target.name)}.????????.partial"):
            _remove(dead)
        with replacing(target) as draft:
            yield draft
    except InputError:
        raise
    except Exception as error:  # a full disk is an OSError, a RuntimeError or safetensors' own
        raise InputError(
            f"Could not write {target}: {error}. What was saved before is whole."
        ) from error


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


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


def find_encoding(file: IO[bytes], name: Path) -> str:
    """The codec for a user's file: Unicode, or Windows-1252 with a warning that quotes it.

    Any other file is called UTF-8, so that decoding fails at the place where it is not.
    """
    sample = bytearray(file.read(_BLOCK))
    unmarked = _BY_FIRST_ZERO.get(sample.find(0, 0, 2), [])
    while sample.isascii() and (block := file.read(_BLOCK)):
        sample = sample[-_BLOCK:] + block
    while not sample[-2:].isascii() and len(sample) < 3 * _BLOCK and (more := file.read(4)):
        sample += more  # the block may end inside a character
    # A code page decodes almost any bytes, so damaged Unicode would pass for one.
    legacy = not sample.isascii() and sample.decode("utf-8", "ignore").isascii() and all(sample[:4])
    matches = from_bytes(
        sample,
        steps=1,
        chunk_size=len(sample),
        threshold=math.inf,  # data is often messier than prose
        cp_isolation=unmarked or ["utf_16", "utf_32", *(["cp1252", "cp1251"] if legacy else [])],
        preemptive_behaviour=False,  # a charset that a row mentions says nothing about the file
    )
    # Cyrillic stands for every script that is not Western, and must fit clearly better.
    best = min(matches, key=lambda m: m.chaos + 0.02 * (m.encoding == "cp1251"), default=None)
    if best and "cp1252" in best.could_be_from_charset:
        words = " ".join(word for word in str(best).split() if not word.isascii())
        warnings.warn(
            f"{name} is not UTF-8, so it is read as Windows-1252, which gives {words[:60]!r}. "
            "If that looks wrong, save it as UTF-8.",
            stacklevel=2,
        )
        return "cp1252"
    return best.encoding if best and best.encoding != "cp1251" else [*unmarked, "utf-8-sig"][0]
