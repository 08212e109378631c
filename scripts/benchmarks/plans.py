"""Plans each shipped TPU config from its model's shape alone. It takes minutes for each.

python -m scripts.benchmarks.plans [CONFIG ...]
"""

import pathlib
import sys
import tempfile

import rljax
from rljax.api.plan import Report, plan
from rljax.cli.plan_table import describe
from scripts.benchmarks import shapes


def shipped_plan(name: str, layers: int = 0) -> Report:
    """For the config's own topology, perhaps with fewer layers."""
    model, topology = shapes.SHIPPED[name]
    with tempfile.TemporaryDirectory() as folder:
        source = shapes.write(model, pathlib.Path(folder), layers)
        return plan(rljax.load_config(name, {"model.name": source}), topology)


if __name__ == "__main__":
    for name in sys.argv[1:] or shapes.SHIPPED:
        print(f"{name}\n{describe(shipped_plan(name))}\n", flush=True)
