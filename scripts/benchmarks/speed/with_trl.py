"""A job by TRL. Its settings are the rows in a micro-batch, and gradient checkpointing."""

import tempfile
from typing import Any

import datasets
import torch
import transformers
import trl

from scripts.benchmarks.speed.job import LEARNING_RATE, Clock, Job


def main(job: Job, folder: str) -> None:
    gpu = torch.cuda.is_available()
    clock = Clock(job, lambda: torch.cuda.max_memory_allocated() if gpu else None)

    class Timer(transformers.TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            clock.begin()

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            if gpu:
                torch.cuda.synchronize()
            clock.end()

    rows = len(job.prompts) * (1 if job.pairs else job.samples)
    at_once = min(job.settings["micro_batch"], rows)
    common = {
        "per_device_train_batch_size": at_once,
        "gradient_accumulation_steps": rows // at_once,
        "gradient_checkpointing": job.settings["checkpointing"],
        "max_steps": job.steps,
        "learning_rate": LEARNING_RATE,
        "bf16": job.dtype == "bfloat16",
        "use_cpu": not gpu,
        "model_init_kwargs": {"dtype": "float32"},
        "save_strategy": "no",
        "report_to": "none",
    }
    given = {"train_dataset": datasets.Dataset.from_list(job.rows()), "callbacks": [Timer()]}
    if job.pairs:
        trl.DPOTrainer(job.model, args=trl.DPOConfig(folder, **common), **given).train()
        return
    sizes = {"num_generations": job.samples, "max_completion_length": job.new}
    settings = trl.GRPOConfig(folder, loss_type="grpo", beta=0.0, **sizes, **common)
    trl.GRPOTrainer(job.model, clock.reward, settings, **given).train()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as output:
        main(Job.given(), output)
