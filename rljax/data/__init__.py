"""Files, TFDS data sets and generated problems, read as tasks."""

from rljax.data.layouts import Layout
from rljax.data.loading import as_row, load
from rljax.data.order import TaskSource
from rljax.data.splits import load_held_out, load_splits

__all__ = ["Layout", "TaskSource", "as_row", "load", "load_held_out", "load_splits"]
