import json
import pathlib
import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.oracle
def test_rljax_and_trl_both_sample_replies_of_the_full_length(tiny_model, tmp_path):
    data = tmp_path / "questions.jsonl"
    data.write_text("".join(json.dumps({"question": f"{i} + 1?"}) + "\n" for i in range(8)))
    flags = [f"--data={data}", f"--model={tiny_model}", "--shape=small", "--workloads=short"]
    flags += ["--sides=rljax,trl", "--steps=1", "--peers_here"]
    command, root = [sys.executable, "-m", "scripts.benchmarks.speed"], pathlib.Path(__file__)
    done = subprocess.run([*command, *flags], capture_output=True, text=True, cwd=root.parents[1])
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [line.split() for line in done.stdout.splitlines()[-2:]]
    assert [x[0] for x in rows] == ["rljax", "trl"] and all(float(x[-1]) > 62 for x in rows)
