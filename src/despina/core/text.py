"""Text files as editors and shells really save them."""

import codecs
import re


class NotText(ValueError):
    """Its message names the cause and the fix."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"{problem}; save the file as UTF-8")
        self.line = line


def decode(data: bytes, errors: str = "strict") -> str:
    """UTF-8, or UTF-16 after its byte order mark, with lines that end in "\\n". Raises NotText, if strict."""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    try:
        text = data.decode(encoding, errors)
    except UnicodeDecodeError as error:
        line = decode(data[: error.start], "replace").count("\n") + 1
        raise NotText(line, f"this line is not {encoding.upper()}") from None
    # Files joined with `cat` have marks in the middle, and DOS tools end a file with Ctrl-Z.
    # Unmarked UTF-16 has a zero between CR and LF, which must not double the lines.
    text = re.sub("\r+\0?\n|\r", "\n", text.replace("\ufeff", "")).removesuffix("\x1a")
    if errors == "strict" and "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise NotText(line, "there are zero bytes, as in UTF-32 or in UTF-16 without a byte order mark")
    return text
