"""95% intervals over questions. One question's samples are not independent, so they count once."""

from typing import NamedTuple

import numpy as np
import scipy.special


class Interval(NamedTuple):
    """A mean and its bounds, which are None where one question cannot give any."""

    mean: float
    low: float | None
    high: float | None


def mean_interval(scores: np.ndarray) -> Interval:
    """From one score per question [Q]: Wilson's interval if all are 0 or 1, else Student's."""
    if not np.isin(scores, (0, 1)).all():
        return _student(scores)
    n, p, z = len(scores), float(scores.mean()), float(scipy.special.ndtri(0.975))
    centre, spread = p + z * z / (2 * n), z * (p * (1 - p) / n + z * z / (4 * n * n)) ** 0.5
    low, high = (np.clip((centre + x) / (1 + z * z / n), 0, 1) for x in (-spread, spread))
    return Interval(p, float(low), float(high))


def paired_interval(before: np.ndarray, after: np.ndarray) -> Interval:
    """Student's interval for the mean of after - before, on the same questions [Q]."""
    return _student(after - before)


def _student(values: np.ndarray) -> Interval:
    n, mean = len(values), float(values.mean())
    if n < 2:
        return Interval(mean, None, None)
    spread = float(scipy.special.stdtrit(n - 1, 0.975) * values.std(ddof=1) / n**0.5)
    return Interval(mean, mean - spread, mean + spread)
