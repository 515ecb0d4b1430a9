"""Text files as editors and shells really save them."""

import codecs
import re
from typing import NamedTuple

# UTF-32 comes first because its little-endian mark starts with that of UTF-16.
_MARKED_ENCODINGS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_STRAY_BYTES = re.compile("[\udc80-\udcff]+")


class Decoded(NamedTuple):
    text: str  # lines end in "\n" alone
    guessed: bool  # some bytes were not Unicode, and were read as Windows-1252


def decode(data: bytes) -> Decoded:
    encoding = _wide_encoding(data)
    if encoding:
        text, strays = data.decode(encoding, "replace"), 0
    else:
        text, strays = _STRAY_BYTES.subn(_as_windows_1252, data.decode("utf-8", "surrogateescape"))
    # Files joined with `cat` have marks in the middle, and DOS tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").removesuffix("\x1a")
    return Decoded(re.sub("\r+\n|\r", "\n", text), strays > 0)


def _wide_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKED_ENCODINGS:
        if data.startswith(mark):
            return encoding
    even_nuls, odd_nuls = data[::2].count(0), data[1::2].count(0)
    if max(even_nuls, odd_nuls) > len(data) // 4:  # mostly ASCII, so every other byte is zero
        return "utf-16-le" if odd_nuls > even_nuls else "utf-16-be"
    return None


def _as_windows_1252(match: re.Match[str]) -> str:
    return match[0].encode("utf-8", "surrogateescape").decode("cp1252", "replace")
