"""A run's logs: JSON Lines files and TensorBoard events on one step axis."""

import json
import math
import pathlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import tensorboardX

METRICS, SAMPLES, EVAL_SAMPLES = "metrics.jsonl", "samples.jsonl", "eval_samples.jsonl"
TENSORBOARD = "tensorboard"


class Logs:
    """Appends to a work folder's logs, after removing what they hold from `first_step` on."""

    def __init__(self, folder: pathlib.Path, first_step: int) -> None:
        self._folder = folder
        for name in (METRICS, SAMPLES, EVAL_SAMPLES):
            _rewind(folder / name, first_step)
        self._events = tensorboardX.SummaryWriter(str(folder / TENSORBOARD), purge_step=first_step)

    def metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """One line of metrics.jsonl, and the same as events."""
        self.append(METRICS, step, [metrics])
        for name, value in metrics.items():
            self._events.add_scalar(name, value, step)
        self._events.flush()

    def append(self, name: str, step: int, records: Iterable[Mapping[str, Any]]) -> None:
        """Adds a line for each record. NaN, which JSON lacks, becomes null."""
        with open(self._folder / name, "a", encoding="utf-8") as file:
            for record in records:
                finite = {
                    key: None if isinstance(x, float) and not math.isfinite(x) else x
                    for key, x in record.items()
                }
                file.write(json.dumps({"step": step, **finite}, default=str) + "\n")

    def read(self, name: str) -> Iterator[dict[str, Any]]:
        """The lines of one log."""
        with open(self._folder / name, encoding="utf-8") as file:
            yield from map(json.loads, file)

    def close(self) -> None:
        """Stops the event writer's thread."""
        self._events.close()


def last_step(folder: pathlib.Path) -> int:
    """The last step that a folder's metrics reach, or 0."""
    path = folder / METRICS
    whole_lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return json.loads(whole_lines[-1])["step"] if whole_lines else 0


def _rewind(path: pathlib.Path, first_step: int) -> None:
    path.touch()
    with open(path, "r+b") as file:
        kept = 0
        for line in file:
            # A line without its end was being written when the run stopped.
            if not line.endswith(b"\n") or json.loads(line)["step"] >= first_step:
                break
            kept += len(line)
        file.truncate(kept)
