"""The order in which training meets its tasks."""

import numpy as np

from rljax.errors import InputError


class TaskSource:
    """Row indices in endless shuffled epochs.

    The caller keeps the only state, a count of the rows taken so far, so resuming is exact.
    """

    def __init__(self, size: int, seed: int) -> None:
        if size < 1:
            raise InputError("there are no training rows")
        self.size = size
        self.seed = seed
        self._latest: tuple[int, np.ndarray] | None = None

    def take(self, cursor: int, count: int) -> list[int]:
        """The indices at positions `cursor` to `cursor + count` of the stream."""
        if cursor < 0 or count < 0:
            raise ValueError(f"cursor and count cannot be negative, got {cursor} and {count}")
        indices: list[int] = []
        while len(indices) < count:
            epoch, start = divmod(cursor + len(indices), self.size)
            indices += self._permutation(epoch)[start : start + count - len(indices)].tolist()
        return indices

    def _permutation(self, epoch: int) -> np.ndarray:
        latest = self._latest
        if latest is None or latest[0] != epoch:
            # NumPy freezes this generator's stream, so an upgrade cannot reorder a resumed run.
            rng = np.random.RandomState([*divmod(int(self.seed) % 2**64, 2**32), epoch])
            latest = self._latest = (epoch, rng.permutation(self.size))
        return latest[1]
