"""CSV and its kin. Every cell stays text, so `007`, `NA` and `1,000` arrive as typed."""

import csv
import io
import itertools
import logging
import re
from collections.abc import Collection, Iterator

from rljax.data.rows import Row, fold
from rljax.errors import InputError

logger = logging.getLogger("rljax")

_DELIMITERS = ",\t;|"
_LINES_SEARCHED_FOR_HEADER = 20


def read_table(text: str, name: str, known: Collection[str]) -> Iterator[Row]:
    """The rows under the header, which is recognised by the folded column names in `known`."""
    lines = io.StringIO(text).readlines()
    start, delimiter = _find_header(lines, known, "\t" if ".tsv" in name.lower() else ",")
    if any(line.strip(f'{_DELIMITERS}" \n') for line in lines[:start] if line[:4] != "sep="):
        logger.warning("%s: the header is on line %d; what is above is skipped", name, start + 1)
    # The default limit of 128 KiB is below a long prompt. It is global, so only ever raise it.
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    records = list(_records(lines, start, delimiter, name))
    if not records:
        return
    (_, header), *body = records
    columns = _columns(header, [cells for _, cells in body], f"{name}:{start + 1}")
    width = max((index + 1 for index, cell in enumerate(header) if cell.strip()), default=0)
    for line, cells in body:
        if cells == header:
            logger.warning("%s:%d: skipped a repeat of the header", name, line)
            continue
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise InputError(
                f"{name}:{line}: {len(cells)} cell(s) under a header of {width}; give every row "
                f"all its cells, and put double quotes around text that contains {delimiter!r}"
            )
        yield Row(f"{name}:{line}", {column: cells[index] for index, column in columns.items()})


def _find_header(lines: list[str], known: Collection[str], usual: str) -> tuple[int, str]:
    """The line and delimiter that give the most known names; failing that, the first line."""
    best, found = (-1, 0, 0, False), (0, usual)
    filled = ((i, line) for i, line in enumerate(lines) if line.strip() and line[:4] != "sep=")
    for index, line in itertools.islice(filled, _LINES_SEARCHED_FOR_HEADER):
        for delimiter in _DELIMITERS:
            cells = [fold(cell.strip().strip('"')) for cell in line.split(delimiter)]
            hits = len({cell for cell in cells if cell in known})
            rank = (hits, -index, len(cells), delimiter == usual)
            if rank > best:
                best, found = rank, (index, delimiter)
    return found


def _records(
    lines: list[str], start: int, delimiter: str, name: str
) -> Iterator[tuple[int, list[str]]]:
    """Records that are not blank, each with the line on which it starts."""
    # Spaces after the delimiter are layout only if the header has them too.
    padded = bool(lines) and re.search(re.escape(delimiter) + " ", lines[start]) is not None
    # Without `strict`, one unclosed quote swallows the rest of the file.
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=padded, strict=True)
    line = start + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        cause = str(error).replace("\t", "\\t")
        raise InputError(
            f"{name}:{line}: broken quoting ({cause}); a cell that starts with a double quote "
            "must end with one, and those inside it must be doubled"
        ) from None


def _columns(header: list[str], body: list[list[str]], origin: str) -> dict[int, str]:
    """Names by position. A nameless column, such as pandas's index, is kept unless it is empty."""
    columns: dict[int, str] = {}
    last = max(index for index, cell in enumerate(header) if cell.strip())
    for index, cell in enumerate(header[: last + 1]):
        if cell.strip():
            if fold(cell) in map(fold, columns.values()):
                raise InputError(f"{origin}: two columns are named {cell.strip()!r}; rename one")
            columns[index] = cell.strip()
        elif any(index < len(cells) and cells[index].strip() for cells in body):
            columns[index] = f"column_{index + 1}"
    return columns
