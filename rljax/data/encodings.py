"""The bytes of a file as text, however it was saved."""

import codecs
import gzip
import logging
import re
import zlib
from pathlib import Path

from rljax.errors import InputError

logger = logging.getLogger("rljax")

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_DATA = {
    b"PK\x03\x04": "is a spreadsheet or zip archive; save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "is a spreadsheet; save it as CSV",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd; unpack it",
    b"\xfd7zXZ": "is compressed with xz; unpack it",
    b"version https://git-lfs": "is a Git LFS pointer, not the data; run `git lfs pull`",
}


def read_bytes(path: Path) -> bytes:
    """The file's content, unpacked if it is gzip, whatever its name."""
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: damaged gzip file ({error})") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from None
    for start, problem in _NOT_DATA.items():
        if data.startswith(start):
            raise InputError(f"{path}: {problem}")
    return data


def decode(data: bytes, name: str) -> str:
    """Text with "\\n" line ends and no byte-order marks."""
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "ignore").count("\n") + 1
        western = _as_western(data) if encoding == "utf-8" else None
        if western is None:
            raise InputError(
                f"{name}:{line}: not valid {encoding.upper()}; save the file as UTF-8"
            ) from None
        logger.warning("%s:%d: not UTF-8, so the file is read as Windows-1252", name, line)
        text = western
    # Joining files with `cat` leaves marks at the start of later lines.
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")
    # DOS programs end a file with Ctrl-Z.
    text = text.lstrip("\ufeff").removesuffix("\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{name}:{line}: holds NUL bytes, so it is damaged or not a text file")
    return text


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # With no mark, UTF-16 shows in the zero half of the ASCII that opens a header or a record.
    if re.match(rb"(?:[^\0]\0){2}", data):
        return "utf-16-le"
    return "utf-16-be" if re.match(rb"(?:\0[^\0]){2}", data) else "utf-8"


def _as_western(data: bytes) -> str | None:
    """Nearly any bytes decode as Windows-1252, so rule out damaged UTF-8 and other scripts."""
    if not data.decode("utf-8", "ignore").isascii() or re.search(rb"[\x80-\xff]{4}", data):
        return None
    try:
        return data.decode("cp1252")
    except UnicodeDecodeError:
        return None
