"""What every side is given, and how it is timed. Peers import this, so it needs only Python."""

import dataclasses
import json
import pathlib
import resource
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

LEARNING_RATE = 1e-6


@dataclasses.dataclass(frozen=True)
class Job:
    """The same prompts at every step.

    Attributes:
      model: A folder whose tokenizer has one word for each id, so that all sides read the same ids.
      pairs: For DPO, each prompt's chosen and rejected reply.
      settings: The side's own.
    """

    model: str
    dtype: str
    prompts: list[str]
    samples: int
    new: int
    steps: int
    pairs: list[list[str]]
    settings: dict[str, Any]

    @staticmethod
    def given() -> "Job":
        """From the file that the command line names."""
        return Job(**json.loads(pathlib.Path(sys.argv[1]).read_text()))

    def rows(self) -> list[dict[str, str]]:
        """The data set of one step."""
        replies = [{"chosen": a, "rejected": b} for a, b in self.pairs] or [{}] * len(self.prompts)
        return [{"prompt": x, **more} for x, more in zip(self.prompts, replies, strict=True)]


class Clock:
    """Sampling is a step's time before the reward is called, and the update its time after."""

    def __init__(self, job: Job, device_peak: Callable[[], int | None]) -> None:
        self._left, self._device_peak = job.steps, device_peak
        self._steps: list[dict[str, float]] = []
        self.begin()

    def begin(self) -> None:
        """Marks the start of a step."""
        self._start = self._sampled = self._scored = time.perf_counter()
        self._words = 0.0

    def reward(self, completions: Sequence[str], **_: Any) -> list[float]:
        """Varies within every group."""
        self._sampled = time.perf_counter()
        self._words = sum(len(x.split()) for x in completions) / len(completions)
        rewards = [float(i % 2) for i in range(len(completions))]
        self._scored = time.perf_counter()
        return rewards

    def end(self) -> None:
        """After the last step it reports and exits, so that no side saves a model."""
        now = time.perf_counter()
        self._steps.append(
            {
                "step": now - self._start,
                "sampling": self._sampled - self._start,
                "reward": self._scored - self._sampled,
                "update": now - self._scored,
                "words": self._words,
            }
        )
        if len(self._steps) == self._left:
            best = min(self._steps, key=lambda x: x["step"])
            peak = self._device_peak() or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            found = best | {"compiling": self._steps[0]["step"] - best["step"], "peak": peak}
            pathlib.Path(sys.argv[2]).write_text(json.dumps(found))
            sys.exit()


def jax_peak() -> int | None:
    """Bytes on an accelerator, or None on a CPU."""
    import jax

    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
