"""Records a JAX trace into a work folder."""

import contextlib
import logging
import pathlib
import tempfile
from collections.abc import Iterator

import jax

from rljax.training import storage

logger = logging.getLogger("rljax")


@contextlib.contextmanager
def trace(folder: storage.Path, step: int) -> Iterator[None]:
    """Each host writes what the block did, under the names that XProf and TensorBoard look for."""
    target = folder / "profile" / "plugins" / "profile" / f"step{step}"
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # It would slow the host down, and so change the picture.
    with tempfile.TemporaryDirectory() as local:
        with jax.profiler.trace(local, profiler_options=options):
            yield
        for kind in ("xplane.pb", "trace.json.gz"):
            for file in pathlib.Path(local).rglob(f"*.{kind}"):
                storage.write(target / f"host{jax.process_index()}.{kind}", file.read_bytes())
    logger.info("The trace of step %d is in %s", step, folder / "profile")
