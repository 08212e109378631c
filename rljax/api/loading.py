"""What every command loads: a model by name, a reward for some data, and JAX's cache."""

import logging
import os
import pathlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from rljax import models, sharding
from rljax.api.workdir import Workdir
from rljax.errors import InputError
from rljax.models.decoder import Decoder, Variables
from rljax.rewards import Reward
from rljax.rollouts.prompts import Prompt, encode, fitting
from rljax.task import Task

logger = logging.getLogger("rljax")


def open_model(name: str, tokenizer: str = "") -> tuple[models.ModelInfo, Callable[[], Any]]:
    """A hub name, model folder or work folder: its description, and a reader of its parameters."""
    if name and "://" not in name and (run := Workdir.at(name)).record():
        return run.info(tokenizer), lambda: models.merge_lora(*run.policy())
    info = models.load_info(name, tokenizer=tokenizer)
    return info, lambda: models.load_params(info)


def make_model(
    info: models.ModelInfo, mesh: Mesh, dtype: str, lora_scale: float = 1.0
) -> models.Model:
    """The model on a mesh. "auto" computes in bfloat16 on accelerators; on CPUs that is slower."""
    if dtype not in ("auto", "float32", "bfloat16"):
        raise InputError(f"dtype must be auto, float32 or bfloat16, not {dtype!r}")
    if dtype == "auto":
        dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    decoder = Decoder(info.config, jnp.dtype(dtype), lora_scale)
    return models.Model(decoder, mesh, info.tokenizer.vocab_size)


def place(variables: Variables, model: models.Model, frozen: bool) -> Variables:
    """Copies numpy variables onto the mesh. Frozen matrices are kept in the compute precision."""

    def put(x: np.ndarray, where: jax.sharding.Sharding) -> jax.Array:
        # A CPU device may adopt a host array's memory, which two roles must never share.
        dtype = model.decoder.dtype if frozen and x.ndim > 1 else np.float32
        return jax.device_put(np.array(x, dtype), where)

    return jax.tree.map(put, variables, sharding.shardings(variables, model.mesh))


def load_prompts(
    info: models.ModelInfo, tasks: Sequence[Task], new_tokens: int, most: int, drop: bool
) -> list[Prompt]:
    """The prompts that leave room for `new_tokens` and have at most `most` tokens (0: any)."""
    positions = info.config.max_positions
    if new_tokens >= positions:
        raise InputError(
            f"{new_tokens} new tokens leave a prompt no room in the model's {positions} positions"
        )
    room = positions - new_tokens
    why = "max_prompt_tokens" if 0 < most < room else f"{positions} positions, {new_tokens} new"
    prompts = encode(info.tokenizer, tasks)
    lengths = [len(prompt.ids) for prompt in prompts]
    kept = fitting(prompts, lengths, min(most or room, room), drop, f"prompts ({why})")
    return [prompts[i] for i in kept]


def load_reward(spec: Any, *task_lists: Sequence[Task]) -> Reward | None:
    """The reward, checked against the tasks. "auto" goes by the answers; None if there are none."""
    if isinstance(spec, str) and spec == "auto":
        spec = _automatic_reward(task_lists[0])
        if spec is None:
            return None
        logger.info("Scoring with the reward %r", spec)
    reward = Reward(spec)
    for tasks in task_lists:
        reward.check(tasks)
    return reward


def _automatic_reward(tasks: Sequence[Task]) -> str | None:
    if all({"numbers", "target"} <= task.columns.keys() for task in tasks):
        return "countdown"
    answers = [task.answer for task in tasks if task.answer is not None]
    if not answers:
        return None
    mathematical = [x for x in answers if isinstance(x, str) and re.search(r"[\d\\]", x)]
    return "math" if 2 * len(mathematical) > len(answers) else "f1"


def use_compilation_cache() -> None:
    """Keeps compiled programs between runs, unless JAX has been given a folder already."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        home = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        jax.config.update("jax_compilation_cache_dir", str(home / "rljax" / "xla"))


def root_keys(seed: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Keys for random weights, for training, and for every evaluation."""
    weights, training, evaluation = jax.random.split(jax.random.key(seed, impl="threefry2x32"), 3)
    return weights, training, evaluation


def default_slots(branches: int, mesh: Mesh) -> int:
    """Replies to decode at once. On a CPU, more than 64 are no faster."""
    per_shard = 64 if jax.default_backend() == "cpu" else 256
    return min(branches, per_shard * sharding.row_shards(mesh))
