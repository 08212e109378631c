"""Arithmetic that is exact while it can be, and that refuses work beyond a fixed size."""

import cmath
import math
from fractions import Fraction

Number = Fraction | complex

_MAX_BITS = 4096
_MAX_FACTORS = 500
TOLERANCE = 1e-12


class NoValueError(Exception):
    """The expression is too large or too unusual to evaluate, so only its text can be compared."""


class MalformedError(Exception):
    """The text is no answer at all: it divides by zero or lacks an argument."""


def _bits(x: Fraction) -> int:
    return max(x.numerator.bit_length(), x.denominator.bit_length())


def bounded(x: Number) -> Number:
    """`x`, if it is small enough to compute with."""
    if _bits(x) > _MAX_BITS if isinstance(x, Fraction) else not cmath.isfinite(x):
        raise NoValueError
    return x


def close(a: Number, b: Number) -> bool:
    """Equality: exact for two rationals, and to a relative `TOLERANCE` otherwise."""
    if isinstance(a, Fraction) and isinstance(b, Fraction):
        return a == b
    if a == 0 or b == 0:
        return a == b
    try:
        return cmath.isclose(a, b, rel_tol=TOLERANCE)
    except OverflowError:
        return False


def add(a: Number, b: Number) -> Number:
    total = bounded(a + b)
    if isinstance(total, Fraction) or a == 0 or b == 0:
        return total
    if close(a, -b):
        return Fraction(0)  # What is left is rounding error.
    if close(total, a) or close(total, b):
        raise NoValueError  # One term has vanished: 10^{20} + \pi would equal 10^{20}.
    return total


def multiply(a: Number, b: Number) -> Number:
    product = bounded(a * b)
    if product == 0 and a != 0 and b != 0:
        raise NoValueError  # Underflow.
    return product


def divide(a: Number, b: Number) -> Number:
    if b == 0:
        raise MalformedError
    return multiply(a, 1 / b)


def power(base: Number, exponent: Number) -> Number:
    if base == 0:
        if complex(exponent).real <= 0:
            raise MalformedError
        return Fraction(0)
    if isinstance(base, Fraction) and isinstance(exponent, Fraction):
        if base < 0 and exponent.denominator % 2:  # The cube root of -8 is -2.
            return power(-base, exponent) * (-1 if exponent.numerator % 2 else 1)
        if (root := _exact_root(base, exponent.denominator)) is not None:
            if root == 1:
                return root
            if (_bits(root) - 1) * abs(exponent.numerator) > _MAX_BITS:
                raise NoValueError
            return bounded(root**exponent.numerator)
    result = complex(base) ** complex(exponent)
    if result == 0:
        raise NoValueError  # Underflow.
    return bounded(result)


def _exact_root(x: Fraction, degree: int) -> Fraction | None:
    if degree == 1:
        return x
    if x < 0 or degree > 64:
        return None
    top, bottom = (
        math.isqrt(n) if degree == 2 else round(n ** (1 / degree)) for n in x.as_integer_ratio()
    )
    return Fraction(top, bottom) if Fraction(top, bottom) ** degree == x else None


def factorial(x: Number) -> Number:
    if not isinstance(x, Fraction) or abs(x) > _MAX_FACTORS:
        raise NoValueError
    if x.denominator > 1:
        return complex(math.gamma(x + 1))  # Variables take fractional values.
    return bounded(Fraction(math.factorial(x.numerator)))


def binomial(n: Number, k: Number) -> Number:
    if isinstance(n, Fraction) and isinstance(k, Fraction) and n.denominator == k.denominator == 1:
        if min(k, n - k) * _bits(n) > 4 * _MAX_BITS:
            raise NoValueError
        return bounded(Fraction(math.comb(n.numerator, k.numerator)))
    return divide(factorial(n), multiply(factorial(k), factorial(n - k)))
