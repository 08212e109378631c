"""Measures the maths verifier on reference solutions.

    python scripts/benchmarks/verifier.py --gsm8k=train.jsonl,test.jsonl --math=math500.jsonl

Prints one JSON object per file, and exits with 1 if a solution fails against its own answer.
"""

import importlib.util
import json
import pathlib
import random
import time
from typing import Any

from absl import app, flags

from rljax.rewards import math_correct

_GSM8K = flags.DEFINE_list("gsm8k", [], "JSON Lines files whose `answer` ends in '#### N'.")
_MATH = flags.DEFINE_list("math", [], "JSON Lines files with `solution` and `answer`.")
_OTHERS = flags.DEFINE_integer("others", 5, "Other rows' answers to try on each solution.", 0)
_COMPARE = flags.DEFINE_integer("compare", 500, "Rows per file to compare with math-verify.", 0)


def _read(path: str) -> list[dict[str, str]]:
    with pathlib.Path(path).open(encoding="utf-8") as file:
        return [json.loads(line) for line in file if line.strip()]


def _compare(pairs: list[tuple[str, str]]) -> dict[str, Any]:
    from math_verify import parse, verify

    differences = []
    for solution, answer in pairs:
        ours = math_correct(solution, answer)
        if ours != verify(parse(f"${answer}$"), parse(solution)):
            differences.append({"ending": solution[-60:], "answer": answer, "rljax": ours})
    return {"pairs": len(pairs), "agree": len(pairs) - len(differences), "differ": differences}


def _measure(rows: list[tuple[str, str]]) -> dict[str, Any]:
    seconds = []

    def verdict(solution: str, answer: str) -> bool:
        start = time.perf_counter()
        correct = math_correct(solution, answer)
        seconds.append(time.perf_counter() - start)
        return correct

    failed = [answer for solution, answer in rows if not verdict(solution, answer)]
    rng = random.Random(0)
    crossed = [
        (solution, own, other)
        for solution, own in rows
        for _, other in rng.sample(rows, min(_OTHERS.value, len(rows)))
        if other != own
    ]
    # Listed and not only counted, because two rows may spell one value differently.
    accepted = [[own, other] for solution, own, other in crossed if verdict(solution, other)]
    report = {
        "rows": len(rows),
        "verified": len(rows) - len(failed),
        "failed": failed,
        "other_answers_tried": len(crossed),
        "other_answers_accepted": accepted,
        "mean_ms": round(1000 * sum(seconds) / len(seconds), 3),
        "slowest_ms": round(1000 * max(seconds), 3),
    }
    if _COMPARE.value and importlib.util.find_spec("math_verify"):
        wrong = rng.sample(crossed, min(_COMPARE.value, len(crossed)))
        pairs = rows[: _COMPARE.value] + [(solution, other) for solution, _, other in wrong]
        report["math_verify"] = _compare(pairs)
    return report


def main(argv: list[str]) -> int:
    if len(argv) > 1 or not (_GSM8K.value or _MATH.value):
        raise app.UsageError("give data files with --gsm8k or --math")
    files = {
        path: [(row["answer"], row["answer"].rpartition("####")[2].strip()) for row in _read(path)]
        for path in _GSM8K.value
    }
    for path in _MATH.value:
        files[path] = [(row["solution"], row["answer"]) for row in _read(path)]
    failures = 0
    for path, rows in files.items():
        report = _measure(rows)
        failures += len(report["failed"])
        print(json.dumps({"file": path, **report}), flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    app.run(main)
