"""Prompt templates. `str.format` will not do, because prompts are full of LaTeX and JSON."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from rljax.data.rows import MISSING, as_text, is_null, lookup, paths
from rljax.errors import InputError, suggest

logger = logging.getLogger("rljax")

_NAME = r"[^\W\d][\w .-]*"
_PIECE = re.compile(
    rf"""
      \{{\{{\{{(?P<braced>{_NAME})\}}\}}\}}             # a field inside literal braces
    | \{{\{{(?P<literal>[^{{}}]*)\}}\}}
    | (?:\\[A-Za-z]+|[_^])(?:\{{[^{{}}]*\}})+           # LaTeX arguments are never fields
    | \{{[ ]*(?P<field>{_NAME})\}}
    """,
    re.VERBOSE,
)
_LATEX_AFTER_N = (
    "abla|atural|e|earrow|eg|eq|ewcommand|ewline|exists|geq?|i|leq?|mid|oindent|olimits|onumber"
    "|orm|ot|otin|parallel|sim|subseteq|u|warrow"
)
_TYPED_NEWLINE = re.compile(rf"\\\\n|\\n(?!(?:{_LATEX_AFTER_N})(?![A-Za-z]))")


def with_newlines(text: str, setting: str) -> str:
    r"""Reads `\n` as a line break, which a shell does not. `\neq` and its kin stay LaTeX."""
    result = _TYPED_NEWLINE.sub(lambda match: "\n" if match[0] == r"\n" else r"\n", text)
    if result.count("\n") > text.count("\n"):
        logger.info(r"%s: \n is read as a line break; write \\n to keep it as typed", setting)
    return result


def field_names(template: str) -> list[str]:
    names = (match["braced"] or match["field"] for match in _PIECE.finditer(template))
    return [name.strip() for name in names if name]


def render(template: str, fields: Mapping[str, Any]) -> str:
    """Fills the template in one pass, so that braces in a row's text are only text."""

    def value(name: str) -> str:
        found = lookup(fields, name.strip())
        if found is MISSING:
            raise InputError(
                f"the template's field {{{name}}} is not a column (for literal braces write "
                f"{{{{{name}}}}}); {suggest(name, paths(fields))}"
            )
        if is_null(found):
            raise InputError(f"the template's field {{{name}}} is null in this row")
        return as_text(found)

    def fill(match: re.Match[str]) -> str:
        if match["field"]:
            return value(match["field"])
        if match["braced"]:
            return "{" + value(match["braced"]) + "}"
        return match[0] if match["literal"] is None else "{" + match["literal"] + "}"

    return _PIECE.sub(fill, template)
