"""Finds the final answer of a reply to a maths question, without looking at the gold."""

import collections
import re
from typing import NamedTuple

from rljax.rewards import latex, markers, units

# Patterns that backtrack only ever see this many characters.
_WINDOW = 400

_HASHES = re.compile(r"(?<!#)####(?!#)")
_HEADING = re.compile(r"[*\s]*(?:step\b|\d+[.):][*\s]+[a-z]{2})", re.I)
_PHRASE = re.compile(
    r"\banswer\**+ ?is\b\**+ ?:?|(?:\bfinal |(?<![a-z] ))\banswer\**+ ?[:=]"
    r"|\bfinal answer\**+(?= ?[\n\d$\\])",
    re.IGNORECASE,
)
_REMARK = re.compile(r"(?:in)?correct|right|wrong|as follows|below|above|clear|simple|\w+ed", re.I)
_CLAUSE_END = re.compile(
    r"(?:\.(?:\s|$)|\n)(?!\s*(?:or\b|=))|\s(?:because|since|which|when|after|as|so)\s"
    r"|\s\((?!or\b)[a-z]{2}|,\s(?!or\b|and\s\W?\d|maybe|perhaps)[a-z]{2}",
    re.IGNORECASE,
)
# In "42 dollars for 3 people", everything after the unit.
_CIRCUMSTANCE = re.compile(
    r"^(\S*\d [a-z ]+?) (?:for|in|on|at|with|from|over) (?!.*(?:=|\bor\b|\bis\b)).*"
)
_ONE_QUANTITY = re.compile(r"(?=.*\d)(?:\\[a-zA-Z]++|[^a-zA-Z]|\b[a-zA-Z]\b)++[a-zA-Z]*+\W*+")
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}")
_HEDGE = re.compile(r"\b(?:or|maybe|perhaps|possibly)\b|^\s*to\s*$", re.IGNORECASE)
_DENIAL = re.compile(r"(?:\bnot|n't|\bnever)(?: be| equal(?: to)?)?\s*$", re.IGNORECASE)
_OPERATORS = tuple("+-*/^=<>")


class Found(NamedTuple):
    """A final answer.

    Attributes:
      texts: The answer; or each candidate of a hedge, all of which must then be right; or nothing.
      prose: Whether the texts may be sentences around the answer.
    """

    texts: tuple[str, ...]
    prose: bool


def marked_answer(text: str) -> Found | None:
    """The last marked answer in text that holds no thinking, or None if nothing is marked."""
    boxes = collections.deque(markers.BOX.finditer(text), maxlen=2)
    box = boxes[-1].start() if boxes else -1
    tag = text.rfind("<answer>")
    hashes, line = _last_hash_line(text)
    last = max(box, tag, hashes)
    if last < 0:
        phrase = _last_phrase(text)
        return None if phrase is None else Found((phrase,), prose=True)

    # A later "the answer is 13" is a correction, but "the answer is 2 more than before" is not.
    phrase = _last_phrase(text[last:].rpartition("</answer>")[2])
    if phrase and _ONE_QUANTITY.fullmatch(phrase):
        return Found((phrase,), prose=True)
    if last == box:
        return Found(_boxed(text, list(boxes)), prose=False)
    content = markers.inside_answer_tags(text) if last == tag else line
    if content is None:
        return Found((), prose=False)
    return Found((_last_phrase(content) or content,), prose=True)


def _boxed(text: str, boxes: list[re.Match[str]]) -> tuple[str, ...]:
    last = markers.read_box(text, boxes[-1].end())
    if last is None:
        return ()
    before = markers.read_box(text, boxes[0].end()) if len(boxes) > 1 else None
    if before:
        gap = text[before[1] : boxes[-1].start()]
        if len(gap) < 40 and latex.normalise(gap).strip("( ").lower() == "or":
            return before[0], last[0]
    return (last[0],)


def _last_hash_line(text: str) -> tuple[int, str]:
    """The position and content of the last "####" that is not a Markdown heading."""
    for match in reversed(collections.deque(_HASHES.finditer(text), maxlen=32)):
        line, _, rest = text[match.end() :].lstrip().partition("\n")
        start = line[:_WINDOW]
        titled = rest.strip() and re.match(r"[*\s]*[a-zA-Z]{2}", start)
        if not (titled or _HEADING.match(start)):
            return match.start(), line.partition("</answer>")[0]
    return -1, ""


def _last_phrase(text: str) -> str | None:
    """The clause after the last "the answer is" or "final answer:" that states something."""
    for match in reversed(collections.deque(_PHRASE.finditer(text), maxlen=8)):
        rest = latex.strip_markup(text[match.end() : match.end() + _WINDOW]).lstrip(": \t\r\n")
        end = _CLAUSE_END.search(rest)
        clause = rest[: end.start()] if end else rest
        if len(_WORD.findall(clause)) > 3:
            # After a bare "Answer:", a sentence with more to come is the start of the working.
            working = match[0].endswith(":") and re.search(r"\d", rest[len(clause) :])
            if working or not re.search(r"\d", clause):
                continue
        if not _REMARK.fullmatch(clause.strip(" !")):
            return _CIRCUMSTANCE.sub(r"\1", clause)
    return None


def last_quantity(text: str) -> tuple[str, ...]:
    """The last number in prose, with the formula and unit it is part of.

    A hedge such as "41 or maybe 42" gives both candidates, and "not 42" gives none.
    """
    digit = re.search(r"\d", text[::-1])
    if digit is None:
        return ()
    end = len(text) - digit.start()
    start = max(0, end - _WINDOW)
    window = latex.strip_markup(text[start : end + 80])
    quantity, before = _split_last_quantity(window)
    if (start and not before) or _DENIAL.search(before):
        return ()
    gap = re.search(r"\d(\D{0,40})$", before)
    if gap and _HEDGE.search(gap[1]) and len(_WORD.findall(gap[1])) <= 5:
        return _split_last_quantity(before)[0], quantity
    return (quantity,)


def _split_last_quantity(text: str) -> tuple[str, str]:
    """The run of formula words around the last digit, and the text before that run."""
    spans = list(re.finditer(r"\n|[!-~]+|\S", text))  # Not all scripts use spaces.
    words = [span[0] for span in spans]
    first = last = max((i for i, word in enumerate(words) if re.search(r"\d", word)), default=-1)
    if last < 0:
        return "", text
    while first and not _ends_sentence(words[first - 1]):
        if not _in_formula(words[first - 1], words[first].startswith(_OPERATORS)):
            break
        first -= 1
    while last + 1 < len(words) and not _ends_sentence(words[last]) and words[last][-1] != ",":
        word = words[last + 1]
        suffix = units.changes_meaning(word.rstrip(".,!;:)").lower())
        if not (suffix or (word != "and" and _in_formula(word, words[last].endswith(_OPERATORS)))):
            break
        last += 1
    bullet = words[first] in ("-", "*") and (first == 0 or words[first - 1] == "\n")
    while bullet or words[first] in ("and", "=", ","):
        first, bullet = first + 1, False
    run = " ".join(words[first : last + 1]).removesuffix(" -").rstrip(".,!;:\"'").lstrip("\"'~")
    run = re.sub(r"^[a-zA-Z]+:|(?<=\d)(?:-[a-z]{2,})+$", "", run)
    # Of a calculation, only the result matters.
    left, equals, right = run.rpartition("=")
    if equals and re.search(r"\d[\s)}]*$", left):
        run = right
    if run.count(")") + run.count("]") > run.count("(") + run.count("["):
        run = run.removesuffix(")")
    return run, text[: spans[first].start()]


def _ends_sentence(word: str) -> bool:
    return word.endswith((".", ":", "!", "?", ";", "\n"))


def _in_formula(word: str, beside_operator: bool) -> bool:
    if word in ("and", "x", "sqrt", "pi"):
        return True
    if len(word.rstrip(".,")) == 1 and word[0].isalpha():
        return beside_operator  # Otherwise it is "a" or "I".
    return word.isascii() and word != "\n" and not _WORD.search(word.replace("sqrt", ""))
