"""One file as rows. The content decides the format, because names often lie."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from rljax.data.encodings import decode, read_bytes
from rljax.data.rows import Row, plain, without_nulls
from rljax.data.tables import read_table
from rljax.errors import InputError

_JSON = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv")
SUFFIXES = (*_JSON, *_TABLES, ".parquet")

_WRAPPERS = ("data", "rows", "examples", "items", "records", "questions")
_SPACE = re.compile(r"\s*")


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, known: Collection[str]) -> list[Row]:
    """All rows of a file. `known` holds the folded column names that mark a table's header."""
    name, data = str(path), read_bytes(path)
    if data.startswith(b"PAR1") or suffix(path) == ".parquet":
        rows = list(_read_parquet(data, name))
    else:
        text = decode(data, name)
        if suffix(path) in _JSON or re.match(r"\s*(\[\s*)?\{", text):
            rows = list(_read_json(text, name))
        else:
            rows = list(read_table(text, name, known))
    if not rows:
        raise InputError(f"{name}: has no rows")
    return rows


def _read_parquet(data: bytes, name: str) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        table = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
        for index, field in enumerate(table.schema):
            if field.type == pa.float32():
                # Widened directly, an answer of 0.1 would become 0.10000000149011612.
                widened = table.column(index).cast(pa.string()).cast(pa.float64())
                table = table.set_column(index, field.name, widened)
        records = table.to_pylist(maps_as_pydicts="strict")
    except (pa.ArrowException, OSError, KeyError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{name}: not a readable parquet file ({cause})") from None
    for number, record in enumerate(records, 1):
        fields = {key: without_nulls(plain(value)) for key, value in record.items()}
        yield Row(f"{name}:row {number}", fields)


def _read_json(text: str, name: str) -> Iterator[Row]:
    values = list(_json_values(text, name))
    if len(values) == 1 and (wrapped := _unwrapped(values[0][1])) is not None:
        values = [(f"{name}:row {number}", item) for number, item in enumerate(wrapped, 1)]
    for origin, value in values:
        if not isinstance(value, dict):
            raise InputError(f"{origin}: a row must be a JSON object, not {json.dumps(value):.40}")
        if isinstance(value.get("paragraphs"), list) and value.keys() <= {"title", "paragraphs"}:
            yield from _squad_questions(value, origin)
        else:
            yield Row(origin, value)


def _unwrapped(value: Any) -> list[Any] | None:
    """The rows of a file that is one object such as {"version": 2, "data": [...]}."""
    if not isinstance(value, dict) or value.keys() & {"prompt", "question", "problem", "messages"}:
        return None
    return next((value[key] for key in _WRAPPERS if isinstance(value.get(key), list)), None)


def _squad_questions(article: dict[str, Any], origin: str) -> Iterator[Row]:
    title = {"title": article["title"]} if "title" in article else {}
    for number, paragraph in enumerate(article["paragraphs"], 1):
        where = f"{origin}, paragraph {number}"
        try:
            rows = [{**qa, **title, "context": paragraph["context"]} for qa in paragraph["qas"]]
        except (KeyError, TypeError):
            raise InputError(f"{where}: a SQuAD paragraph needs `context` and `qas`") from None
        yield from (Row(where, fields) for fields in rows)


def _json_values(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """Top-level values and the items of top-level arrays, each with its file and line.

    One scanner serves JSON Lines, arrays and indented objects one after another.
    """
    decoder = json.JSONDecoder(object_pairs_hook=_object)
    at, counted, line, in_array = 0, 0, 1, False
    while (at := _skip_space(text, at)) < len(text):
        line += text.count("\n", counted, at)
        counted = at
        if text[at] == ("]" if in_array else "["):
            at, in_array = at + 1, not in_array
            continue
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            near = text[error.pos : error.pos + 20].partition("\n")[0]
            raise InputError(f"{name}:{line}: not valid JSON ({cause}: {near!r})") from None
        except RecursionError:
            raise InputError(f"{name}:{line}: nested too deeply") from None
        except ValueError as error:
            raise InputError(f"{name}:{line}: {error}") from None
        yield f"{name}:{line}", value
        at = _skip_space(text, at)
        at += text.startswith(",", at)
    if in_array:
        raise InputError(f"{name}:{line}: the JSON array is never closed; is the file cut short?")


def _skip_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if fields[key] is not value and fields[key] != value:
                raise ValueError(f"the key {key!r} occurs twice with different values")
    return fields
