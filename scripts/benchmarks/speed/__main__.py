"""Times rljax, TRL and Tunix on the same ids, each in a process of its own, in turn.

    python -m scripts.benchmarks.speed --data=gsm8k/train.jsonl [--workloads=short,dpo]

The peers are installed in .venv-trl and .venv-tunix. This process never opens an accelerator.
"""

import dataclasses
import json
import os
import pathlib
import subprocess
import sys
import tempfile
from typing import Any

from absl import app, flags, logging

from rljax.models import costs
from rljax.models.config import DecoderConfig
from scripts.benchmarks import shapes
from scripts.benchmarks.speed import alone, inputs
from scripts.benchmarks.speed.job import Job

FLAGS, HERE = flags.FLAGS, "scripts.benchmarks.speed"
# Prompts, their tokens (0 for GSM8K's own), replies to each, and their tokens.
SIZES = {
    "short": (4, 0, 8, 64),
    "long_prompts": (2, 512, 8, 32),
    "long_replies": (1, 0, 8, 512),
    "large": (16, 256, 8, 256),
    "dpo": (4, 512, 2, 64),
    "ragged": (16, 0, 8, 256),
}
WORKLOADS = (*SIZES, "start", "growth", "parts")
PACKAGES = {"trl": ["trl==1.20.*", "torch==2.13.0"], "tunix": ["google-tunix==0.1.7"]}


@dataclasses.dataclass
class Bench:
    """What the workloads of one run share."""

    folder: pathlib.Path
    shape: DecoderConfig
    asked: list[list[int]]
    rate: float
    on_cpu: bool

    def job(self, prompts: int, length: int, samples: int, new: int, pairs: bool = False) -> Job:
        """Of these sizes, without settings."""
        ids = inputs.texts(self.asked, prompts, length) if length else self.asked[:prompts]
        # A given reply's stop token is added by each side.
        given = inputs.texts(self.asked[::-1], 2 * prompts * pairs, new - 1)
        replies = [" " + inputs.words(x) for x in given]
        both = [replies[i : i + 2] for i in range(0, len(replies), 2)]
        texts, model = list(map(inputs.words, ids)), str(self.folder / "model")
        return Job(model, FLAGS.dtype, texts, samples, new, 1 + FLAGS.steps, both, {})

    def floor(self, job: Job) -> float:
        """Seconds for a forward pass (sampling, or DPO's reference) and an update, at `rate`."""
        trees = [(self.shape, len(x.split()), job.samples, job.new) for x in job.prompts]
        needed = sum(sum(costs.forward_flops(*x)) + costs.update_flops(*x, True) for x in trees)
        return needed / self.rate

    def sides(self, name: str) -> dict[str, dict[str, Any]]:
        """Each side's settings for speed, and for the short workload its lean ones too."""
        rows = (1 if name == "dpo" else 8) if self.on_cpu else 32
        found = {"rljax": {}, "trl": {"micro_batch": rows, "checkpointing": False}}
        if name != "dpo":
            found["tunix"] = {"micro_batch": max(rows // 8, 1)}
        if name == "short":
            found["rljax lean"] = {"learner.remat": "always", "learner.row_length": 256}
            found["trl lean"] = {"micro_batch": rows, "checkpointing": True}
        return {side: x for side, x in found.items() if side in FLAGS.sides}

    def run(self, module: str, job: Job, python: str = sys.executable) -> dict[str, float] | None:
        """What the module reports, with an empty compilation cache. None if it fails."""
        with tempfile.TemporaryDirectory(dir=self.folder) as own:
            given, result = pathlib.Path(own, "job.json"), pathlib.Path(own, "result.json")
            given.write_text(json.dumps(dataclasses.asdict(job)))
            done = subprocess.run(
                [python, "-m", f"{HERE}.{module}", str(given), str(result)],
                env=os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{own}/cache"},
                stdout=subprocess.DEVNULL if module.startswith("with_") else None,
                stderr=subprocess.PIPE,
                text=True,
            )
            if done.returncode:
                print(f"  {module} FAILED with {done.returncode}:\n{done.stderr[-1500:]}")
                return None
            return json.loads(result.read_text()) if result.exists() else {}


def python_for(library: str, platform_extra: list[str]) -> str:
    """A peer's own interpreter, installed on first use."""
    if library == "rljax" or FLAGS.peers_here:
        return sys.executable
    folder = pathlib.Path(f".venv-{library}")
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", str(folder)], check=True)
        wanted = PACKAGES[library] + platform_extra * (library == "tunix")
        subprocess.run([f"{folder}/bin/python", "-m", "pip", "install", "-q", *wanted], check=True)
        (folder / "installed").touch()
    return f"{folder}/bin/python"


def compare(bench: Bench, name: str, pythons: dict[str, str]) -> bool:
    """Prints a line for each side, and says whether all of them ran."""
    job = bench.job(*SIZES[name], pairs=name == "dpo")
    floor, ours, ran = bench.floor(job), None, True
    print(f"  the floor is {floor:.3g} s")
    print(f"  {'':11}    step sampling  reward  update  x rljax  floor  compiling  peak GB  tokens")
    for side, settings in bench.sides(name).items():
        library = side.split()[0]
        x = bench.run(
            f"with_{library}", dataclasses.replace(job, settings=settings), pythons[library]
        )
        if x is None:
            ran = False
            continue
        ours = x["step"] if side == "rljax" else ours
        times = "".join(f"{x[part]:8.2f}" for part in ("step", "sampling", "reward", "update"))
        print(
            f"  {side:11}{times}{x['step'] / ours if ours else float('nan'):10.2f}"
            f"{floor / x['step']:7.0%}{x['compiling']:11.1f}{x['peak'] / 1e9:9.2f}{x['words']:8.1f}"
        )
    return ran


def growth(bench: Bench) -> bool:
    """Ten times the prompts, the samples and the length, on a small random model."""
    (folder := bench.folder / "growth").mkdir()
    shape = inputs.write_model(folder / "model", shapes.hf_config("small"))
    small, first = dataclasses.replace(bench, folder=folder, shape=shape), None
    cases = {"base": (1, 1, 1), "prompts": (10, 1, 1), "samples": (1, 10, 1), "length": (1, 1, 10)}
    for name, (prompts, samples, length) in cases.items():
        job = small.job(4 * prompts, 32 * length, 8 * samples, 32 * length)
        if (x := small.run("with_rljax", job)) is None:
            return False
        now = {"FLOPs": small.floor(job), "time": x["step"], "peak memory": x["peak"]}
        first = first or now
        ratios = "  ".join(f"{key} x {value / first[key]:.2f}" for key, value in now.items())
        print(f"  {name:8}{x['step']:7.2f} s{x['peak'] / 1e9:6.2f} GB  {ratios}")
    return True


def start(bench: Bench) -> None:
    """As shipped, the quick start evaluates the untrained model before its first step."""
    for i, overrides in enumerate(([], ["--config.eval.limit=0"])):
        cold, cached = (
            alone.first_step(bench.folder / f"run{i}{n}", bench.folder / f"cache{i}", overrides)
            for n in "ab"
        )
        print(f"  {cold:6.1f} s cold, {cached:6.1f} s with the cache  {' '.join(overrides)}")


def main(_: list[str]) -> int:
    logging.set_verbosity(logging.WARNING)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    if unknown := set(FLAGS.workloads) - set(WORKLOADS):
        raise app.UsageError(
            f"no workload {', '.join(unknown)}: choose from {', '.join(WORKLOADS)}"
        )
    device = json.loads(
        subprocess.check_output([sys.executable, "-m", f"{HERE}.rate", FLAGS.dtype])
    )
    print(
        "{kind}, jax {jax}: {0:,.0f} GFLOP/s in {1}".format(
            device["rate"] / 1e9, FLAGS.dtype, **device
        )
    )
    extra = {"cpu": [], "gpu": ["jax[cuda12]"], "tpu": ["jax[tpu]"]}[device["platform"]]
    pythons = {x.split()[0]: python_for(x.split()[0], extra) for x in FLAGS.sides}
    with tempfile.TemporaryDirectory() as name:
        folder, source = pathlib.Path(name), FLAGS.shape and shapes.hf_config(FLAGS.shape)
        shape = inputs.write_model(folder / "model", source or FLAGS.model)
        asked = inputs.questions(FLAGS.data, FLAGS.model)
        bench, ran = Bench(folder, shape, asked, device["rate"], device["platform"] == "cpu"), True
        for workload in FLAGS.workloads:
            print(f"\n{workload}")
            if workload == "start":
                start(bench)
            elif workload == "growth":
                ran &= growth(bench)
            elif workload == "parts":
                for part in ("short", "long_prompts", "long_replies"):
                    print(f"  {part:13}", end="", flush=True)
                    ran &= bench.run("parts", bench.job(*SIZES[part])) is not None
            elif workload == "ragged":
                ran &= bench.run("alone", bench.job(*SIZES[workload])) is not None
            else:
                ran &= compare(bench, workload, pythons)
    return int(not ran)


if __name__ == "__main__":
    flags.DEFINE_string("data", None, "GSM8K as JSON Lines.", required=True)
    flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "For Tunix, a Llama.")
    flags.DEFINE_enum("shape", None, shapes.NAMES, "Random weights; --model only tokenises.")
    flags.DEFINE_enum("dtype", "float32", ["float32", "bfloat16"], "Of the products.")
    flags.DEFINE_list("workloads", [x for x in WORKLOADS if x != "large"], "Also: large.")
    flags.DEFINE_list("sides", ["rljax", "trl", "tunix", "rljax lean", "trl lean"], "Who runs.")
    flags.DEFINE_integer("steps", 1, "After the first. The fastest counts.", lower_bound=1)
    flags.DEFINE_bool("peers_here", False, "Take the peers from this environment.")
    app.run(main)
