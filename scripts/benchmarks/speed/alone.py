"""The workloads that have no peer: ragged sampling, and the time to the first step."""

import os
import pathlib
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np

from rljax import sharding
from rljax.api import loading
from rljax.sampling import Sampler, steps
from scripts.benchmarks.speed.job import Job

SLOTS = 16


def ragged(job: Job) -> None:
    """Replies of 8 to `job.new` tokens, with slots refilled and in batches that wait for all."""
    loaded = loading.Shelf(sharding.make_mesh(1), job.dtype)(job.model)
    model, variables = loaded.model, loaded.variables()
    paths = [[int(x[1:]) for x in text.split()] for text in job.prompts for _ in range(job.samples)]
    spread = np.linspace(8, job.new, len(paths)).astype(int)
    lengths, keys = (
        np.random.default_rng(0).permutation(spread),
        jax.random.split(jax.random.key(0), len(paths)),
    )
    sampler = Sampler.plan(model, max(map(len, paths)) + job.new, SLOTS, group=job.samples)
    decode, passes = steps.decode, []

    def counted(*given: Any) -> Any:
        found = decode(*given)
        passes.append(int((found[1].position - given[7].position).max()))
        return found

    def run(at_once: int) -> tuple[float, float]:
        passes.clear()
        start, session = time.perf_counter(), sampler.start(variables)
        for i in range(0, len(paths), at_once):
            some = slice(i, i + at_once)
            session.generate(paths[some], keys[some], lengths[some].tolist())
        return time.perf_counter() - start, lengths.sum() / (SLOTS * sum(passes))

    with mock.patch.object(steps, "decode", counted):
        sampler.start(variables).generate(paths[:SLOTS], keys[:SLOTS], 2)
        refilled, static = run(len(paths)), run(SLOTS)
    for name, (seconds, filled) in {"refilled": refilled, "static": static}.items():
        print(f"  {name:9}{seconds:8.2f} s  {seconds / refilled[0]:.2f} x  {filled:.0%} filled")


def first_step(folder: pathlib.Path, cache: pathlib.Path, overrides: Sequence[str]) -> float:
    """Seconds from starting the quick start's process until it has logged a training step."""
    command = [sys.executable, "-m", "rljax", "train", "--config=quickstart", f"--workdir={folder}"]
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache)}
    start = time.perf_counter()
    with subprocess.Popen(
        [*command, *overrides], env=environment, stderr=subprocess.PIPE, text=True
    ) as process:
        assert process.stderr is not None
        said = []
        for line in process.stderr:
            if line.startswith("step 1/"):
                process.kill()
                return time.perf_counter() - start
            said.append(line)
    raise RuntimeError("the quick start ended before its first step:\n" + "".join(said))


if __name__ == "__main__":
    ragged(Job.given())
