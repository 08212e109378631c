"""What a run shows. Progress goes to standard error, and results to standard output."""

import contextlib
import datetime
import logging
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import rich.console
import rich.progress

from rljax import hosts

_SHOWN = ("reward", "truncated", "entropy", "kl", "grad_norm")
_OF_GIVEN = ("loss", "accuracy", "grad_norm")


@contextlib.contextmanager
def notes_after_checks() -> Iterator[None]:
    """Holds log lines back until the block has passed, so that a mistake is all that is said."""
    logger = logging.getLogger("rljax")
    held: list[logging.LogRecord] = []

    def hold(record: logging.LogRecord) -> bool:
        held.append(record)
        return False

    logger.addFilter(hold)
    try:
        yield
    finally:
        logger.removeFilter(hold)
    for record in held if hosts.is_first() else ():
        logger.handle(record)


class Progress:
    """A bar in a terminal or notebook, and a line per step anywhere else."""

    def __init__(self, step: int, steps: int) -> None:
        self._steps = steps
        self._seconds: list[float] = []
        self._console = rich.console.Console(
            stderr=True, markup=False, highlight=False, quiet=not hosts.is_first()
        )
        self._live = self._console.is_terminal or self._console.is_jupyter
        self._bar = rich.progress.Progress(
            rich.progress.SpinnerColumn(),
            rich.progress.BarColumn(bar_width=20),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TextColumn("{task.description}"),
            console=self._console,
            disable=not self._live,
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("compiling", total=steps, completed=step)

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bar.stop()

    def trained(self, step: int, metrics: Mapping[str, float]) -> None:
        """Shows a step, and the time that the rest will take at the recent pace."""
        self._seconds = [*self._seconds[-9:], metrics["step_seconds"]]
        pace = statistics.median_low(self._seconds)
        left = f"{datetime.timedelta(seconds=round(pace * (self._steps - step)))} left"
        names = _SHOWN if "sampled_tokens" in metrics else _OF_GIVEN
        shown = [f"{name} {metrics[name]:.3f}" for name in names if name in metrics]
        self._bar.update(self._task, completed=step, description="  ".join([*shown[:1], left]))
        if not self._live:
            speed = (
                "{step_seconds:.1f} s  {tokens_per_second:,.0f} tokens/s  {peak_share:.0%} of peak"
            )
            self._line(step, [*shown, speed.format_map(metrics), left])

    def evaluated(self, step: int, metrics: Mapping[str, float]) -> None:
        """Shows the main held-out scores."""
        names = [name for name in metrics if name.split("/", 1)[1] in ("reward", *_OF_GIVEN)]
        if names:
            self._line(step, [f"{name} {metrics[name]:.3f}" for name in names])

    def _line(self, step: int, parts: Sequence[str]) -> None:
        self._console.print("  ".join([f"step {step}/{self._steps}", *parts]), soft_wrap=True)


def print_examples(before: Sequence[Mapping[str, Any]], after: Sequence[Mapping[str, Any]]) -> None:
    """The first reply to each of the first three questions."""
    pairs = {a["question"]: (a, b) for a, b in reversed(list(zip(before, after, strict=True)))}
    for question in sorted(pairs)[:3]:
        prompt = pairs[question][0]["prompt"]
        text = prompt if isinstance(prompt, str) else str(prompt[-1].get("content"))
        # As literals, so that a model's control characters cannot act on the terminal.
        print(f"\nPrompt: {'...' * (len(text) > 200) + text[-200:]!r}")
        for label, entry in zip(("before", "after"), pairs[question], strict=True):
            reward = "none" if entry["reward"] is None else f"{entry['reward']:.2f}"
            note = "" if entry["finished"] else " (cut off)"
            print(f"  {label:6} reward {reward}  {entry['completion'][:300]!r}{note}")


def print_held_out(before: Mapping[str, float | None], after: Mapping[str, float | None]) -> None:
    """How a method's own loss and errors changed on held-out rows."""
    print("\nOn held-out rows:")
    for name, now in after.items():
        if name.split("/")[0] in (*_OF_GIVEN, "error") and None not in (now, before.get(name)):
            print(f"  {name:8} {before[name]:.3f} before, {now:.3f} after")


def print_comparison(comparison: Mapping[str, Any], max_new_tokens: int) -> None:
    """Before, after and the paired gain."""
    print(
        f"\nHeld-out reward on {comparison['questions']} questions, replies of up to "
        f"{max_new_tokens} tokens, with 95% intervals:"
    )
    for label in ("before", "after", "gain"):
        row, style = comparison[label], "+.3f" if label == "gain" else " .3f"
        bounds = "" if row["low"] is None else f"[{row['low']:{style}}, {row['high']:{style}}]"
        note = f"{row['finished']:.0%} of replies finished" if "finished" in row else "paired"
        print(f"  {label:6} {row['mean']:{style}}  {bounds}  {note}")
