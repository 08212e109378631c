"""A run's folder. docs/runs.md describes what is in it."""

import contextlib
import dataclasses
import datetime
import fcntl
import functools
import importlib.metadata
import json
import os
import pathlib
import platform
import shutil
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from rljax import hosts, models
from rljax.api.config import differences
from rljax.errors import InputError
from rljax.training import checkpoints, logs
from rljax.training.loop import State

_RECORD = "config.json"
_FOLDERS = ("checkpoints", "initial", "model", logs.TENSORBOARD)
_PACKAGES = ("rljax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "transformers", "numpy")
# Changing these changes no update, beyond rounding and the length of a schedule. The data is
# compared by content, so its files may move.
_MAY_CHANGE = (
    *("steps", "eval_every", "checkpoint_every", "keep_checkpoints", "data.train", "data.eval"),
    *("rollout.slots", "learner.row_length", "learner.remat"),
    *("mesh.data", "mesh.fsdp", "mesh.tensor"),
)


@dataclasses.dataclass(frozen=True)
class Workdir:
    """A work folder, which need not exist yet. The path is absolute, as Orbax requires."""

    path: pathlib.Path

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "Workdir":
        """The work folder at a path as a user would write it."""
        if "://" in os.fspath(path) or not os.fspath(path):
            raise InputError(f"a work folder must be a local path, not {os.fspath(path)!r}")
        return cls(pathlib.Path(path).expanduser().resolve())

    @property
    def checkpoints(self) -> pathlib.Path:
        """The folder of checkpoints."""
        return self.path / "checkpoints"

    def record(self) -> dict[str, Any] | None:
        """The run's config.json, or None if this is not a work folder."""
        try:
            record = json.loads((self.path / _RECORD).read_text(encoding="utf-8"))
        except (OSError, ValueError):
            return None
        if not isinstance(record, dict) or "format_version" not in record:
            return None
        checkpoints.check_format(record, self.path)
        return record

    def latest_step(self) -> int | None:
        """The step of the newest checkpoint, if there is one."""
        return checkpoints.latest_step(self.checkpoints) if self.record() else None

    def check(self, config: Mapping[str, Any], data: Mapping[str, str]) -> None:
        """Raises unless this run can start here or go on from what is here."""
        record, step = self.record(), self.latest_step()
        if record is None:
            for name in (_RECORD, *_FOLDERS, logs.METRICS, logs.SAMPLES, logs.EVAL_SAMPLES):
                if (self.path / name).exists():
                    raise InputError(f"{self.path} has a {name} that is not from an rljax run")
        logged = logs.last_step(self.path)
        if record is None or (step is None and not logged):
            return
        changed = [
            f"{key} was {old!r} and is now {new!r}"
            for key, (old, new) in differences(record["config"], config).items()
            if key not in _MAY_CHANGE
        ] or [f"the rows of {key} differ" for key in differences(record["data"], data)]
        if changed:
            raise InputError(
                f"{self.path} holds another run: {'; '.join(changed)}. Use a new work folder"
            )
        if step is None and logged == record["config"]["steps"]:
            raise InputError(f"{self.path} has a whole run's logs but no checkpoint: use a new one")
        if step is not None and config["steps"] < step:
            raise InputError(f"{self.path} is already at step {step}, past steps={config['steps']}")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Makes the folder, and keeps other runs out of it."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("w")
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}") from error
        with lock:
            # Some network file systems have no locks; only a lock that is held stops the run.
            with contextlib.suppress(OSError):
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise InputError(f"another run is using {self.path}") from None
            yield

    def write_record(
        self, config: Mapping[str, Any], data: Mapping[str, str], base: str, date: datetime.date
    ) -> None:
        """Writes config.json, whole or not at all. The run began from `base` on `date`."""
        versions = {"python": platform.python_version()}
        for package in _PACKAGES:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                versions[package] = importlib.metadata.version(package)
        record = {
            "format_version": checkpoints.FORMAT_VERSION,
            "config": config,
            "data": data,
            "base_model": base,
            "date": date.isoformat(),
            "versions": versions,
            "devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        }
        partial = self.path / f".{_RECORD}.partial"
        partial.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
        partial.replace(self.path / _RECORD)

    def begin(self, info: models.ModelInfo, initial: Mapping[str, Any] | None) -> None:
        """Stores what the run needs of its model, so that it never reads the source again.

        Args:
          initial: The starting parameters, if LoRA or a reference keeps using them. Each host
            writes its own shards, in the dtype they have.
        """

        def describe() -> None:
            for name in _FOLDERS:  # Left by an attempt that reached no checkpoint.
                shutil.rmtree(self.path / name, ignore_errors=True)
            models.save_info(info, self.path / "model")

        hosts.on_first(describe)
        if initial is not None:
            checkpoints.save(self.path / "initial", State(0, {"params": initial}, []), keep=1)

    def info(self, tokenizer: str = "") -> models.ModelInfo:
        """The model's config and tokenizer."""
        self._last_step()
        info = models.load_info(str(self.path / "model"), tokenizer=tokenizer)
        info.tokenizer.today = datetime.date.fromisoformat((self.record() or {})["date"])
        return info

    def initial_params(self, like: Any = None) -> dict[str, Any]:
        """What `begin` stored: as float32 numpy arrays, or placed and typed as `like` is."""
        wanted = None if like is None else {"params": like}
        return checkpoints.read_trained(self.path / "initial", 0, wanted)["params"]

    def policy(self) -> tuple[dict[str, Any], dict[str, Any], float]:
        """The newest checkpoint's parameters, its adapter (or nothing), and that one's scale."""
        trained = checkpoints.read_trained(self.checkpoints, self._last_step())
        if "lora" not in trained:
            return trained["params"], {}, 1.0
        return self.initial_params(), trained["lora"], self._lora_scale()

    def params(self, like: Any) -> dict[str, Any]:
        """The newest parameters with any adapter merged in, placed and typed as `like` is."""
        step = self._last_step()
        if "lora" not in checkpoints.trained_shapes(self.checkpoints, step):
            return checkpoints.read_trained(self.checkpoints, step, {"params": like})["params"]
        lora, scale = checkpoints.read_trained(self.checkpoints, step)["lora"], self._lora_scale()
        adapted = [(layer, target) for layer in lora for target in lora[layer]]
        # An adapted kernel is read as it was stored, so that it is rounded only after the sum.
        stored = checkpoints.trained_shapes(self.path / "initial", 0)["params"]
        unrounded = jax.tree.map(lambda x: x, like)
        for layer, target in adapted:
            dense = unrounded[layer][target]
            dense["kernel"] = dense["kernel"].update(dtype=stored[layer][target]["kernel"].dtype)
        params = self.initial_params(unrounded)
        for layer, target in adapted:
            dense, wanted = params[layer][target], like[layer][target]["kernel"]
            merged = _merge(dense["kernel"], lora[layer][target], scale, wanted)
            dense["kernel"] = merged.block_until_ready()
        return params

    def _lora_scale(self) -> float:
        lora = (self.record() or {})["config"]["lora"]
        return lora["alpha"] / lora["rank"]

    def _last_step(self) -> int:
        step = self.latest_step()
        if step is None:
            problem = "has no checkpoint yet" if self.record() else "is not an rljax work folder"
            raise InputError(f"{self.path} {problem}")
        return step


@functools.partial(jax.jit, static_argnums=(2, 3))
def _merge(
    kernel: jax.Array, adapter: Mapping[str, Any], scale: float, like: jax.ShapeDtypeStruct
) -> jax.Array:
    change = jnp.matmul(adapter["a"], adapter["b"], precision="highest")
    merged = kernel.astype(jnp.float32) + scale * change
    return jax.lax.with_sharding_constraint(merged.astype(like.dtype), like.sharding)
