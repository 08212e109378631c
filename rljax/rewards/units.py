"""Separates a quantity from its unit. Units are compared by name and never converted."""

import re

from rljax.rewards.expression import FUNCTIONS

_SPELLINGS = """
    mm millimeter millimetre; cm centimeter centimetre; m meter metre; km kilometer kilometre;
    in inch inches; ft foot feet; yd yard; mi mile; mg milligram; g gram; kg kilogram; lb pound;
    oz ounce; ml milliliter millilitre; l liter litre; gal gallon; s sec second; min minute;
    h hr hour; day; week; month; yr year; deg degree; rad radian; percent; dollar usd; cent;
    euro eur; yen; rupee; mph; kph; unit; sq square; cubic
"""
_UNITS = {name: group.split()[0] for group in _SPELLINGS.split(";") for name in group.split()}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_SCALES["trillion"] = 10**12
# Words after a number that make it another number, or no answer at all.
_QUALIFIERS = {"or", "not", "wrong", "incorrect", "plus", "minus", "factorial", "half", "halves"}
_QUALIFIERS |= {"thirds", "fourths", "fifths", "tenths", "hundredths"}
_POWERS = {"squared": "^2", "cubed": "^3"}
_CURRENCY = re.compile(r"\\(\$|euro|pounds|yen|rupee) ?")
_BASE = re.compile(r"([0-9A-F]*\d[0-9A-F]*)_\{? ?(\d+) ?\}?")
_SUFFIX_START = re.compile(r"(?:(?<=[\d})])|(?<=\\pi)(?= )) ?(?=[a-zA-Z])")
_SUFFIX = re.compile(r"(?:[a-zA-Z ./']|\^\{?[23]\}?)++")


def _known(word: str) -> str | None:
    return _UNITS.get(word) or (_UNITS.get(word.removesuffix("s")) if len(word) > 2 else None)


def changes_meaning(word: str) -> bool:
    """Whether a word after a number must be read with it: a unit, or one such as "million"."""
    unit = word != "in" and _known(word.partition("^")[0]) is not None
    return unit or word in _SCALES or word in _POWERS


def split_unit(text: str) -> tuple[str, str]:
    """The quantity and the standard name of its unit ("" for none) in normalised text."""
    if base := _BASE.fullmatch(text):
        return base[1], f"base {base[2]}"
    currency = ""
    if sign := _CURRENCY.search(text):
        currency = _known(sign[1]) or "dollar"
        text = _CURRENCY.sub("", text).strip()
    for start in _SUFFIX_START.finditer(text):
        suffix = text[start.end() :]
        if not _SUFFIX.fullmatch(suffix):
            continue
        words = re.findall(r"[a-z]+|\^\d|/", re.sub("[{}]", "", suffix.lower()))
        if not _is_unit(words, spaced=bool(start[0])):
            break
        quantity = text[: start.start()]
        while words and words[0] in _SCALES:
            quantity = f"({quantity})({_SCALES[words.pop(0)]})"
        return quantity, currency or _unit_name(words)
    return text, currency


def _is_unit(words: list[str], spaced: bool) -> bool:
    first = words[0]
    if _QUALIFIERS.intersection(words) or first in FUNCTIONS or first in _POWERS:
        return False
    if _known(first):
        return spaced or len(first) > 1  # "5 m" is a length and "5m" a product.
    if first in ("st", "nd", "rd", "th"):
        return True
    return spaced and len(first) > 2 and re.search("[aeiou]", first) is not None


def _unit_name(words: list[str]) -> str:
    names = [_known(word) or _POWERS.get(word) or word.removesuffix("s") for word in words]
    name = " ".join(names).replace("per ", "/ ").replace("mph", "mi / h").replace("kph", "km / h")
    return re.sub(r"\bcubic (\w+)", r"\1 ^3", re.sub(r"\bsq (\w+)", r"\1 ^2", name))
