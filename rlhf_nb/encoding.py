"""From a user's bytes to the name of their encoding."""

import math
import warnings
from pathlib import Path
from typing import IO

from charset_normalizer import from_bytes

_BLOCK = 1 << 18
# Without a byte-order mark, statistics take short texts for Chinese in the other byte order.
_BY_FIRST_ZERO = {0: ["utf_16_be", "utf_32_be", "utf_32"], 1: ["utf_16_le", "utf_32_le"]}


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
    if legacy and len(sample) < 12:  # in so few bytes, one sign would count as a mess
        sample += b" text" * 4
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
