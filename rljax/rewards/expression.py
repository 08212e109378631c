"""Evaluates one LaTeX or plain-text expression at fixed points, by recursive descent."""

import cmath
import contextlib
import math
import re
import zlib
from collections.abc import Callable, Iterator
from fractions import Fraction

from rljax.rewards import arithmetic
from rljax.rewards.arithmetic import MalformedError, NoValueError, Number

_POINTS = 3
_MAX_DEPTH = 40

FUNCTIONS: dict[str, Callable[[complex], complex]] = {
    "sin": cmath.sin,
    "cos": cmath.cos,
    "tan": cmath.tan,
    "cot": lambda x: 1 / cmath.tan(x),
    "sec": lambda x: 1 / cmath.cos(x),
    "csc": lambda x: 1 / cmath.sin(x),
    "arcsin": cmath.asin,
    "arccos": cmath.acos,
    "arctan": cmath.atan,
    "exp": cmath.exp,
    "ln": cmath.log,
    "log": cmath.log,
}
_CONSTANTS = {"pi": complex(math.pi), "e": complex(math.e), "i": 1j}
_GREEK = {"alpha", "beta", "gamma", "delta", "theta", "lambda", "mu", "sigma", "phi", "omega"}
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_TIMES, _OVER = ("*", "times"), ("/", "div")
_NOT_A_FACTOR = {"", "+", "-", ")", "]", "}", *_TIMES, *_OVER}
_TOKEN = re.compile(
    r"\d*\.\d*\\overline\{\d+\}|(?:\d*\.\d+|\d+\.?)(?:[eE][-+]?\d+)?|\\[a-zA-Z]+"
    rf"|{'|'.join(FUNCTIONS)}|sqrt|pi|[a-zA-Z](?:_\w|_\{{\w+\}})?|\S"
)
_MIXED = re.compile(
    r"(?<![\d.^_])(\d++)(?: ?\\frac ?(?:\{(\d+)\}|(\d)) ?(?:\{(\d+)\}|(\d))| (\d+)/(\d+)(?![\d.]))"
)


def evaluate(text: str) -> tuple[Number, ...]:
    """The expression's values at each of the fixed points, which are all equal if it is constant.

    Raises:
      NoValueError: If it is beyond this parser or its size limits.
      MalformedError: If it divides by zero or lacks an argument.
    """
    text = _MIXED.sub(lambda m: "({}+{}/{})".format(*filter(None, m.groups())), text)
    tokens = [
        token[1:] if re.match(r"\\[a-zA-Z]", token) else token for token in _TOKEN.findall(text)
    ]
    try:
        first = _Parser(tokens, 0)
        value = first.whole()
        if not first.has_variables:
            return (value,) * _POINTS
        return (value, *(_Parser(tokens, point).whole() for point in range(1, _POINTS)))
    except (ArithmeticError, ValueError) as error:
        raise NoValueError from error


def _variable(name: str, point: int) -> Fraction:
    """A value between 1/2 and 5/2 in size that looks random but is the same in every process."""
    value = Fraction(1, 2) + Fraction(zlib.crc32(f"{point}{name}".encode()) % 20011 + 1, 10007)
    # Each variable is negative once, to tell |x| from x; neighbours such as x and y take turns.
    return -value if point == 1 + ord(name[0]) % 2 else value


def _literal(token: str) -> Number:
    if repeating := re.fullmatch(r"(\d*)\.(\d*)\\overline\{(\d+)\}", token):
        whole, fixed, cycle = repeating.groups()
        tail = Fraction(int(cycle), 10 ** len(cycle) - 1)
        return (int(whole + fixed or "0") + tail) / 10 ** len(fixed)
    digits, _, exponent = token.lower().partition("e")
    scale = arithmetic.power(Fraction(10), Fraction(exponent or 0))
    return arithmetic.multiply(Fraction(digits), scale)


def _is_number(token: str) -> bool:
    return re.match(r"\.?[\d\\]", token) is not None and token != "\\"


class _Parser:
    """Computes as it reads, so the work is one bounded operation per token."""

    def __init__(self, tokens: list[str], point: int) -> None:
        self._tokens = tokens[::-1]
        self._point = point
        self._depth = 0
        self._in_bars = False
        self.has_variables = False

    def whole(self) -> Number:
        value = self._sum()
        if self._tokens:
            raise NoValueError
        return value

    def _peek(self) -> str:
        return self._tokens[-1] if self._tokens else ""

    def _take(self, *choices: str) -> str:
        return self._tokens.pop() if self._peek() in choices else ""

    def _until(self, closer: str) -> Number:
        outer, self._in_bars = self._in_bars, closer == "|"
        value = self._sum()
        self._in_bars = outer
        if not self._take(closer):
            raise NoValueError
        return value

    @contextlib.contextmanager
    def _nested(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise NoValueError
        yield
        self._depth -= 1

    def _sum(self) -> Number:
        value = self._product()
        while self._peek() in ("+", "-"):
            value = arithmetic.add(value, self._product())
        return value

    def _product(self) -> Number:
        value = self._signed()
        while True:
            if self._take(*_TIMES):
                value = arithmetic.multiply(value, self._signed())
            elif self._take(*_OVER):
                value = arithmetic.divide(value, self._signed())
            elif self._factor_follows():
                value = arithmetic.multiply(value, self._power())
            else:
                return value

    def _factor_follows(self) -> bool:
        token = self._peek()
        # "4 2" is not a product.
        return not (token in _NOT_A_FACTOR or _is_number(token) or (token == "|" and self._in_bars))

    def _signed(self) -> Number:
        negative = False
        while sign := self._take("+", "-"):
            negative ^= sign == "-"
        value = self._power()
        return -value if negative else value

    def _power(self) -> Number:
        with self._nested():
            value = self._atom()
            if self._take("!"):
                value = arithmetic.factorial(value)
            return arithmetic.power(value, self._signed()) if self._take("^") else value

    def _argument(self) -> Number:
        r"""One argument of a command. Without braces it is one digit: \frac34 is 3/4."""
        token = self._peek()
        if token in ("", "}"):
            raise MalformedError
        if len(token) > 1 and token.isdigit():
            self._tokens[-1:] = [token[1:], token[0]]
        with self._nested():
            return self._atom()

    def _atom(self) -> Number:
        if not self._tokens:
            raise NoValueError
        token = self._tokens.pop()
        if _is_number(token):
            return _literal(token)
        if token == "{" and self._peek() == "}":
            raise MalformedError
        if token in _CLOSERS:
            return self._until(_CLOSERS[token])
        if token == "|":
            inner = self._until("|")
            return max(inner, -inner) if isinstance(inner, Fraction) else complex(abs(inner))
        if token == "frac":
            return arithmetic.divide(self._argument(), self._argument())
        if token == "binom":
            return arithmetic.binomial(self._argument(), self._argument())
        if token in ("sqrt", "surd"):
            degree = self._until("]") if self._take("[") else Fraction(2)
            with self._nested():
                radicand = self._atom() if _is_number(self._peek()) else self._argument()
            return arithmetic.power(radicand, arithmetic.divide(Fraction(1), degree))
        if token in FUNCTIONS:
            return self._function(token)
        if token in _CONSTANTS:
            return _CONSTANTS[token]
        if token in _GREEK or re.fullmatch(r"[a-zA-Z](_.+)?", token):
            self.has_variables = True
            return _variable(re.sub("[{}]", "", token), self._point)
        raise NoValueError

    def _function(self, name: str) -> Number:
        base = self._argument() if name == "log" and self._take("_") else None
        exponent = self._argument() if self._take("^") else Fraction(1)
        if exponent == -1 and f"arc{name}" in FUNCTIONS:
            name, exponent = f"arc{name}", Fraction(1)
        if self._take("("):
            argument = self._until(")")
        else:  # \sin 2x \cos x is sin(2x) cos(x).
            argument = self._power()
            while self._factor_follows() and self._peek() not in FUNCTIONS:
                argument = arithmetic.multiply(argument, self._power())
        x = complex(argument)
        y = FUNCTIONS[name](x)
        value = arithmetic.bounded(y)
        if name in ("sin", "cos", "tan", "cot") and abs(y) < 1e-15 * min(abs(x), 100):
            value = Fraction(0)  # The rounding error of \sin\pi.
        if base is not None:
            value = arithmetic.divide(value, cmath.log(base))
        return arithmetic.power(value, exponent)
