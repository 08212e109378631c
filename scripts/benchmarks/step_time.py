"""Times one GRPO step in rljax and in TRL, each in a process of its own, one after the other.

    python scripts/benchmarks/step_time.py --data=gsm8k/train.jsonl

Both get the same model, prompts, sample counts, token limit and float32 precision, and a reward
that varies within every group. A step is sampling, reward and update. The first step is warm-up.
"""

import itertools
import json
import pathlib
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

from absl import app, flags, logging

DATA = flags.DEFINE_string("data", None, "GSM8K as JSON Lines.", required=True)
MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "The model.")
STEPS = flags.DEFINE_integer("steps", 2, "Timed steps.")
SIDE = flags.DEFINE_string("side", "", "Run only this side, in this process.")

PROMPTS, SAMPLES, TOKENS = 4, 8, 64
# TRL as it comes, and trading memory for speed: replies per micro-batch, gradient checkpointing.
TRL_SETTINGS = {"trl_default": (8, True), "trl_no_checkpointing": (8, False)}


def questions() -> list[dict[str, Any]]:
    with open(DATA.value) as file:
        rows = map(json.loads, itertools.islice(file, PROMPTS * (STEPS.value + 1)))
        return [{"prompt": [{"role": "user", "content": row["question"]}]} for row in rows]


def alternating(completions: list[Any], **_: Any) -> list[float]:
    return [float(i % 2) for i in range(len(completions))]


def run_rljax(folder: str) -> tuple[list[float], list[float]]:
    import rljax

    config = rljax.load_config("grpo")
    config.model.name, config.model.dtype = MODEL.value, "float32"
    config.data.train, config.reward, config.steps = questions(), alternating, STEPS.value + 1
    config.rollout.update(prompts=PROMPTS, samples=SAMPLES, max_new_tokens=TOKENS)
    config.optimizer.learning_rate, config.eval.limit = 1e-6, 0
    rljax.train(config, folder)
    lines = map(json.loads, pathlib.Path(folder, "metrics.jsonl").read_text().splitlines())
    steps = [line for line in lines if "step_seconds" in line]
    return [line["step_seconds"] for line in steps], [line["reply_tokens"] for line in steps]


def run_trl(folder: str, micro_batch: int, checkpointing: bool) -> tuple[list[float], list[float]]:
    import datasets
    import transformers
    import trl

    seconds: list[float] = []

    class Timer(transformers.TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            self.start = time.perf_counter()

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            seconds.append(time.perf_counter() - self.start)

    settings = trl.GRPOConfig(
        folder,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=PROMPTS * SAMPLES // micro_batch,
        gradient_checkpointing=checkpointing,
        num_generations=SAMPLES,
        max_completion_length=TOKENS,
        max_steps=STEPS.value + 1,
        learning_rate=1e-6,
        loss_type="grpo",
        beta=0.0,
        bf16=False,
        use_cpu=True,
        model_init_kwargs={"dtype": "float32"},
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    data = datasets.Dataset.from_list(questions())
    trainer = trl.GRPOTrainer(MODEL.value, alternating, settings, data, callbacks=[Timer()])
    trainer.train()
    logs = [log for log in trainer.state.log_history if "completions/mean_length" in log]
    return seconds, [log["completions/mean_length"] for log in logs]


def run_side(side: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        run = run_rljax(folder) if side == "rljax" else run_trl(folder, *TRL_SETTINGS[side])
    seconds, lengths = run
    return {
        "step_seconds": statistics.mean(seconds[1:]),
        "first_step_seconds": seconds[0],
        "reply_tokens": statistics.mean(lengths[1:]),
        "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
    }


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    if SIDE.value:
        print("\n" + json.dumps(run_side(SIDE.value)))
        return
    results = {}
    for side in ["rljax", *TRL_SETTINGS]:
        command = [sys.executable, *sys.argv, f"--side={side}"]
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        results[side] = json.loads(output.splitlines()[-1])
    ours = results["rljax"]
    for side, result in results.items():
        result["time_ratio"] = result["step_seconds"] / ours["step_seconds"]
        result["memory_ratio"] = result["peak_gb"] / ours["peak_gb"]
        print(json.dumps({"side": side} | {key: round(x, 2) for key, x in result.items()}))


if __name__ == "__main__":
    app.run(main)
