"""A job by `rljax.train`. Its settings are config overrides."""

import tempfile
from typing import Any
from unittest import mock

import rljax
from rljax.training.loop import Loop
from scripts.benchmarks.speed.job import LEARNING_RATE, Clock, Job, jax_peak


def main(job: Job) -> None:
    clock, step = Clock(job, jax_peak), Loop.step

    def timed(*given: Any) -> Any:
        clock.begin()
        found = step(*given)
        clock.end()
        return found

    config = rljax.load_config("dpo" if job.pairs else "grpo", job.settings)
    config.model.update(name=job.model, dtype=job.dtype)
    config.data.train, config.steps, config.eval.limit = job.rows(), job.steps, 0
    config.rollout.prompts, config.optimizer.learning_rate = len(job.prompts), LEARNING_RATE
    if not job.pairs:
        config.rollout.update(samples=job.samples, max_new_tokens=job.new)
        config.reward = clock.reward
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Loop, "step", timed):
        rljax.train(config, folder)


if __name__ == "__main__":
    main(Job.given())
