"""Reads an answer as quantities, equations and collections of them, and compares two."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from fractions import Fraction

from rljax.rewards import arithmetic, expression, latex, units
from rljax.rewards.arithmetic import MalformedError, NoValueError, Number

MAX_CHARS = 1000
_MAX_DEPTH = 8

_BRACKET = re.compile(r"[(\[{]|[)\]}]|\\begin|\\end")
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})++(?!,?\d)")
_MATRIX = re.compile(r"\\begin\{([pb]?matrix)\}(.*)\\end\{\1\}")
_NAME = re.compile(r"(?:[a-zA-Z]|\\[a-z]+)(?:_\w|_\{\w+\})?(?:\([a-z]\))?")
_PLAIN = re.compile(r"[-+]?[\d.]+")
_SUM_TO_DO = re.compile(r"[\d)] ?(?:[-+*]|\\times|\\div) ?[-(\d.]")
_ARITHMETIC = re.compile(r"(?:[-+*/\d.() ]|\\times|\\div)++")


@dataclasses.dataclass(frozen=True)
class Quantity:
    """An expression or a word. Without `values` it is compared by its text."""

    text: str
    values: tuple[Number, ...] | None = None
    unit: str = ""


@dataclasses.dataclass(frozen=True)
class Group:
    """Items in order if `kind` is a pair of brackets, and in any order for a "set" or "union"."""

    kind: str
    items: tuple["Answer", ...]


@dataclasses.dataclass(frozen=True)
class Equation:
    left: "Answer"
    right: "Answer"


Answer = Quantity | Group | Equation


def read(text: str) -> Answer | None:
    """The answer that `text` spells, or None if it is empty or malformed."""
    text = text.strip()
    if len(text) > MAX_CHARS:
        return Quantity(text) if text else None
    text = latex.normalise(text)
    braces = re.findall(r"\\.|([{}])", text)
    if braces.count("{") != braces.count("}") or not re.search(r"[^\W_]|\\\{", text):
        return None
    if re.fullmatch(r"-?\d{1,3}(?: \d{3})+", text):
        text = text.replace(" ", "")
    # Inside brackets a comma always separates items: (12,102) is an interval.
    for match in reversed(list(_THOUSANDS.finditer(text))):
        before = text[: match.start()]
        if len(re.findall(r"[(\[]|\\\{", before)) == len(re.findall(r"[)\]]|\\\}", before)):
            text = before + match[0].replace(",", "") + text[match.end() :]
    try:
        return _read(text, 0)
    except MalformedError:
        return None


def _depths(text: str) -> Iterator[int]:
    """For each character, the number of brackets open before it."""
    steps = {
        match.start(): 1 if match[0] in ("(", "[", "{", r"\begin") else -1
        for match in _BRACKET.finditer(text)
    }
    depth = 0
    for index in range(len(text)):
        yield depth
        depth += steps.get(index, 0)


def _split(text: str, separator: str) -> list[str]:
    """Splits at the separators outside all brackets."""
    matches = list(re.finditer(separator, text))
    depths = list(_depths(text)) if matches else []
    cuts = [match for match in matches if depths[match.start()] == 0]
    starts, ends = [0, *(cut.end() for cut in cuts)], [*(cut.start() for cut in cuts), len(text)]
    return [text[start:end].strip() for start, end in zip(starts, ends, strict=True)]


def _read(text: str, depth: int) -> Answer:
    if depth > _MAX_DEPTH:
        return Quantity(text)

    def each(texts: list[str]) -> tuple[Answer, ...]:
        return tuple(_read(item, depth + 1) for item in texts)

    if len(items := _split(text, r",? (?:and|or) |[,;]")) > 1:
        return _set(each(items))
    if len(items := _split(text, r"=|\\in(?![a-z])")) > 1:
        left, right = each([items[0], items[-1]])
        return Equation(left, right) if items[0] else right
    if len(items := _split(text, r"\\cup")) > 1:
        return Group("union", each(items))
    if interval := _inequality_as_interval(text):
        return _read(interval, depth + 1)
    if matrix := _MATRIX.fullmatch(text):
        rows = [each(_split(row, "&")) for row in _split(matrix[2], r"\\row") if row]
        # A vector equals the tuple of its entries.
        cells = tuple(row[0] if len(row) == 1 else Group("()", row) for row in rows)
        return cells[0] if len(cells) == 1 else Group("()", cells)
    enclosed = re.fullmatch(r"\\?([(\[{])(.*?)\\?([)\]}])", text)
    if enclosed and min(list(_depths(text))[enclosed.start(2) :]) > 0:
        items = _split(enclosed[2], ",")
        if enclosed[1] == "{":
            return _set(each([item for item in items if item]))
        if len(items) > 1 and not re.search(r"\\(?:pm|mp)\b", text):
            return Group(enclosed[1] + enclosed[3], each(items))
    if re.search(r"\\(?:pm|mp)\b", text):
        signs = [("+", "-"), ("-", "+")]
        return _set(each([text.replace(r"\pm", a).replace(r"\mp", b) for a, b in signs]))
    return _quantity(text)


def _set(items: tuple[Answer, ...]) -> Answer:
    flat: list[Answer] = []
    for item in items:
        flat += item.items if isinstance(item, Group) and item.kind == "set" else [item]
    return flat[0] if len(flat) == 1 else Group("set", tuple(flat))


def _inequality_as_interval(text: str) -> str | None:
    """Turns "1 < x ≤ 3" into "(1,3]", and likewise for a bound on one side."""
    parts = [part.strip() for part in re.split("([<≤>≥])", text)]
    if len(parts) not in (3, 5):
        return None
    if set(parts[1::2]) <= {">", "≥"}:
        parts = [{">": "<", "≥": "≤"}.get(part, part) for part in reversed(parts)]
    if len(parts) == 3:
        variable_first = re.fullmatch("[a-zA-Z]", parts[0])
        parts = [r"-\infty", "<", *parts] if variable_first else [*parts, "<", r"\infty"]
    low, opens, name, closes, high = parts
    if not (re.fullmatch("[a-zA-Z]", name) and {opens, closes} <= {"<", "≤"}):
        return None
    return f"{'(' if opens == '<' else '['}{low},{high}{')' if closes == '<' else ']'}"


def _quantity(text: str) -> Quantity:
    # As a product of variables, "east" would equal "seat".
    if text != "pi" and re.fullmatch(r"\(?[^\W\d_](?:[^\W\d_]|[ .'])+\)?", text):
        return Quantity(text.strip("()").casefold())
    text, unit = units.split_unit(text)
    try:
        return Quantity(text, expression.evaluate(text), unit)
    except NoValueError:
        return Quantity(text.removeprefix("+"), None, unit)


def same(reply: Answer, gold: Answer) -> bool:
    """Whether the reply's answer is the gold one."""
    if isinstance(reply, Equation) and isinstance(gold, Equation):
        sides_equal = same(reply.left, gold.left) and same(reply.right, gold.right)
        return sides_equal or _proportional(_residuals(reply), _residuals(gold))
    if isinstance(reply, Equation):
        # "x = 5", "x + y = 5" and "2 + 3 = 5" state a value, but "x + y - 5 = 0" does not.
        implicit = isinstance(reply.right, Quantity) and reply.right.text == "0"
        return (_states_value(reply) or not implicit) and same(reply.right, gold)
    if isinstance(gold, Equation):
        return _states_value(gold) and same(reply, gold.right)
    if isinstance(reply, Quantity) and isinstance(gold, Quantity):
        return _same_quantity(reply, gold)
    if isinstance(reply, Group) and isinstance(gold, Group):
        return _same_group(reply, gold)
    return False


def _same_group(reply: Group, gold: Group) -> bool:
    if reply.kind != gold.kind or len(reply.items) != len(gold.items):
        return False
    if gold.kind not in ("set", "union"):
        return all(map(same, reply.items, gold.items))
    unmatched = list(gold.items)
    for item in reply.items:
        index = next((i for i, other in enumerate(unmatched) if same(item, other)), None)
        if index is None:
            return False
        del unmatched[index]
    return True


def _same_quantity(reply: Quantity, gold: Quantity) -> bool:
    if reply.unit and gold.unit and reply.unit != gold.unit:
        return False
    if reply.values is None or gold.values is None:
        return _compact(reply.text) == _compact(gold.text)
    # Otherwise copying "12 + 30" from the question would earn the reward for 42.
    unworked = _ARITHMETIC.fullmatch(reply.text) and _SUM_TO_DO.search(reply.text)
    if unworked and _PLAIN.fullmatch(gold.text):
        return False
    if all(map(arithmetic.close, reply.values, gold.values)):
        return True
    if {reply.unit, gold.unit} != {"percent", ""}:
        return False
    percent, plain = (reply.values, gold.values) if reply.unit else (gold.values, reply.values)
    return all(arithmetic.close(a / 100, b) for a, b in zip(percent, plain, strict=True))


def _compact(text: str) -> str:
    text = re.sub(r"(?<!\d) | (?!\d)", "", text)
    return re.sub(r"([_^])\{(\w)\}", r"\1\2", text)


def _states_value(equation: Equation) -> bool:
    left = equation.left
    if not isinstance(left, Quantity):
        return True  # As in (x, y) = (1, 2).
    return left.values is None or len(set(left.values)) == 1 or bool(_NAME.fullmatch(left.text))


def _residuals(equation: Equation) -> list[Number]:
    """Left minus right at each point; empty unless that depends on a variable."""
    left, right = equation.left, equation.right
    if isinstance(left, Quantity) and isinstance(right, Quantity) and left.values and right.values:
        with contextlib.suppress(ArithmeticError):
            residuals = [a - b for a, b in zip(left.values, right.values, strict=True)]
            if len(set(residuals)) > 1 and not (left.unit or right.unit):
                return residuals
    return []


def _proportional(a: list[Number], b: list[Number]) -> bool:
    if not a or not b or Fraction(0) in a + b:
        return False
    try:
        ratios = [x / y for x, y in zip(a, b, strict=True)]
    except ArithmeticError:
        return False
    return all(arithmetic.close(ratio, ratios[0]) for ratio in ratios[1:])
