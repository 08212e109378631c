"""What the terms of a weighted sum are given, and what they must provide."""

import dataclasses
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol

from rljax.task import Task


@dataclasses.dataclass(frozen=True)
class Reply:
    """One completion to score.

    Attributes:
      task: The problem it answers.
      text: The decoded completion, without its final stop token.
      ids: The sampled ids, the stop token included.
      finished: False if the length limit cut it off.
      prompt_text: The prompt as the chat template rendered it, which shows a prefilled `<think>`.
    """

    task: Task
    text: str
    ids: list[int]
    finished: bool
    prompt_text: str


@dataclasses.dataclass(frozen=True)
class Progress:
    """Where training stands, and where a reward may report its own figures."""

    step: int
    max_steps: int
    log_metric: Callable[[str, float], None]


class Part(Protocol):
    """One term of a reward."""

    @property
    def name(self) -> str: ...

    def check(self, tasks: Sequence[Task]) -> None:
        """Raises InputError if the tasks lack what this part needs."""

    def score(self, replies: Sequence[Reply], progress: Progress) -> Any | Awaitable[Any]:
        """One number or None per reply, now or when awaited. The caller validates them."""


def origins(tasks: Sequence[Task], indices: Sequence[int]) -> str:
    """Where the first few of some rows came from, for a message."""
    names = [tasks[index].origin or f"row {index + 1}" for index in indices[:3]]
    return ", ".join(names) + (", ..." if len(indices) > 3 else "")
