"""Trains the quick start's recipe on a task, and says how much of the gain is only brevity.

    python scripts/benchmarks/learning.py --workdir=runs/quickstart
    python scripts/benchmarks/learning.py --workdir=runs/squad --squad=squad/questions.jsonl

A finished run is not trained again. Besides the reward, replies are scored on whether a gold answer
appears anywhere in them, finished or not. Shortening a reply can only lower that score.
"""

import json
import pathlib
import re
from typing import Any

from absl import app, flags, logging
from ml_collections import ConfigDict

import rljax
from rljax.evaluation import held_out

WORKDIR = flags.DEFINE_string("workdir", None, "The run's folder.", required=True)
SQUAD = flags.DEFINE_string("squad", "", "SQuAD-style questions, in place of arithmetic.")
SEED = flags.DEFINE_integer("seed", 0, "The run's seed.")

_TEMPLATE = "{context}\n\nQuestion: {question}\nAnswer with a few words from the passage."


def use_squad(config: ConfigDict) -> None:
    """Answerable questions on short passages, which two cores can train on in minutes."""
    tasks = rljax.data.load(SQUAD.value, rljax.data.Layout(template=_TEMPLATE))
    tasks = [x for x in tasks if x.answer != [""] and len(x.columns["context"].split()) <= 100]
    spared = set(sorted({x.columns["context"] for x in tasks})[::4])
    config.data.train = [x for x in tasks if x.columns["context"] not in spared]
    config.data.eval = [x for x in tasks if x.columns["context"] in spared]
    config.data.update(max_prompt_tokens=208, drop_overlong=True)
    config.rollout.update(max_new_tokens=12, temperature=0.8, unfinished="score")
    config.eval.update(limit=200, long_max_new_tokens=0)
    config.update(reward="f1", steps=50, eval_every=0, checkpoint_every=25)


def mentions(record: dict[str, Any]) -> float:
    golds = [record["answer"]] if isinstance(record["answer"], str) else record["answer"]
    patterns = (rf"(?<!\w){re.escape(gold)}(?!\w)" for gold in golds)
    return float(any(re.search(x, record["completion"], re.IGNORECASE) for x in patterns))


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    config = rljax.load_config("quickstart", {"seed": SEED.value})
    if SQUAD.value:
        use_squad(config)
    summary = rljax.train(config, WORKDIR.value)
    lines = pathlib.Path(WORKDIR.value, "eval_samples.jsonl").read_text().splitlines()
    records = [x | {"reward": mentions(x)} for x in map(json.loads, lines)]
    for name in sorted(summary.keys() - {"step"}):
        before, after = (
            [x for x in records if (x["eval"], x["step"]) == (name, step)]
            for step in (0, summary["step"])
        )
        print(f"\nThe gold answer appears in the reply ({name}):")
        print(json.dumps(held_out.compare(before, after)))


if __name__ == "__main__":
    app.run(main)
