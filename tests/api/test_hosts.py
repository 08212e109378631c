"""Whole runs on two real processes over loopback, with two devices each."""

import contextlib
import json
import os
import socket
import subprocess
import sys

import pytest

import rljax
from rljax.api.workdir import Workdir
from rljax.models.heads import Head
from tests import bucket, support, tiny
from tests.support import lines

pytestmark = pytest.mark.hosts

REWARD = """
import os, zlib

def uneven(prompts, completions, completion_ids, **_):
    if os.environ.get("BROKEN"):
        return ["not a number"] * len(completions)
    with open(os.environ["SCORED"], "a") as file:
        file.writelines(f"{x}\\n" for x in zip(prompts, completion_ids))
    # Some prompts never vary, so that dynamic sampling has to go round again.
    return [
        len(p[0]["content"]) % 3 and zlib.crc32(c[0]["content"].encode()) % 5
        for p, c in zip(prompts, completions)
    ]
"""


@pytest.fixture
def settings(tiny_model, tmp_path, monkeypatch):
    rows = [{"question": "q" * (1 + 7 * i), "answer": "1"} for i in range(9)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows[:6])))
    (tmp_path / "held.jsonl").write_text("\n".join(map(json.dumps, rows[6:])))
    (tmp_path / "mine.py").write_text(REWARD)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SCORED", "scored_alone")
    return {
        **{"model.name": tiny_model, "data.train": "rows.jsonl", "data.eval": "held.jsonl"},
        **{"reward": "mine.py:uneven", "steps": 2, "eval.temperature": 0, "mesh.fsdp": 1},
        **{"rollout.prompts": 2, "rollout.samples": 3, "rollout.max_new_tokens": 40},
        **{"rollout.slots": 4, "rollout.stop": "7", "method.kl_weight": 0.1},
    }


def on_two_hosts(settings, workdir, second_flags=(), second_variables=None, name="dapo"):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    command = [sys.executable, "-m", "rljax", "train", f"--config={name}", f"--workdir={workdir}"]
    command += [f"--coordinator={address}", "--num_processes=2"]
    command += [f"--config.{key}={value}" for key, value in settings.items()]
    with contextlib.ExitStack() as stack:
        processes = []
        for i, (flags, variables) in enumerate([((), None), (second_flags, second_variables)]):
            own = {"JAX_NUM_CPU_DEVICES": "2", "SCORED": f"scored_{i}", "XDG_CACHE_HOME": "cache"}
            process = subprocess.Popen(
                [*command, f"--process_id={i}", *flags],
                **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True},
                env=os.environ | own | (variables or {}),
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        return [(*x.communicate(timeout=400), x.returncode) for x in processes]


def texts(workdir):
    found = [x for name in ("samples", "eval_samples") for x in lines(workdir / f"{name}.jsonl")]
    return [(x["step"], x["completion"], x["reward"]) for x in found]


# In the second mesh each shard of the batch lies across both hosts.
@pytest.mark.parametrize("mesh", [(1, 2, 2), pytest.param((1, 1, 4), marks=pytest.mark.slow)])
def test_two_hosts_match_one_score_each_sample_once_and_write_one_log(mesh, settings, tmp_path):
    axes = dict(zip(("mesh.data", "mesh.fsdp", "mesh.tensor"), mesh, strict=True))
    first, second = on_two_hosts(settings | axes, "two")
    assert (first[2], second[2]) == (0, 0), first[1] + second[1]
    assert "Held-out reward" in first[0] and "step 2/2" in first[1]
    assert "Held-out" not in second[0] and "step" not in second[1]

    rljax.train(rljax.load_config("dapo", settings), "one")
    two, one = tmp_path / "two", tmp_path / "one"
    assert texts(two) == texts(one)
    assert len({x["tokens"] for x in lines(one / "samples.jsonl")}) > 2
    assert max(x["sampling_rounds"] for x in support.training_lines(one)) > 1
    for a, b in zip(*(lines(x / "metrics.jsonl") for x in (two, one)), strict=True):
        same = [name for name in b if not support.is_timed(name)]
        support.assert_close([a[name] for name in same], [b[name] for name in same], 1e-4)
    support.assert_close(support.first_moments(two, 2), support.first_moments(one, 2), 1e-5)
    alone, *shares = ((tmp_path / f"scored_{x}").read_text().splitlines() for x in ("alone", 0, 1))
    assert all(shares) and sorted(shares[0] + shares[1]) == sorted(alone)

    for folder in ("two", "one"):
        rljax.train(rljax.load_config("dapo", settings | {"steps": 3}), folder)
    assert texts(two) == texts(one)


@pytest.mark.slow
def test_two_hosts_match_one_with_a_critic_and_a_reward_model(settings, tmp_path):
    tiny.write_reward_model("rm", Head(), layers=1)
    settings |= {"reward": "model('rm')", "rollout.max_new_tokens": 8}
    first, second = on_two_hosts(settings | {"mesh.fsdp": 2, "mesh.tensor": 2}, "two", name="ppo")
    assert (first[2], second[2]) == (0, 0), first[1] + second[1]
    rljax.train(rljax.load_config("ppo", settings), "one")
    two, one = (list(zip(*texts(tmp_path / x), strict=True)) for x in ("two", "one"))
    assert two[1] == one[1]
    support.assert_close(two[2], one[2], 1e-4)
    support.assert_close(*(support.first_moments(tmp_path / x, 2) for x in ("two", "one")), 1e-4)


GAME = """
import os, random, time, zlib
from rljax.envs import Environment, Step

class Game(Environment):
    stop, turn = tuple("aeiou0123456789"), 0

    def step(self, action):
        self.turn += 1
        time.sleep(random.random() / 20)
        return Step(action[:2], zlib.crc32(action.encode()) % 5, self.turn == 3)

    def close(self):
        with open(os.environ["SCORED"], "a") as file:
            file.write("x")
"""


@pytest.mark.slow
@pytest.mark.parametrize(("name", "fsdp", "tensor"), [("areal", 2, 2), ("grpo", 1, 4)])
def test_two_hosts_play_each_episode_once_and_match_one(name, fsdp, tensor, settings, tmp_path):
    (tmp_path / "game.py").write_text(GAME)
    del settings["method.kl_weight"]
    settings |= {"env.name": "game.py:Game", "env.max_tokens": 128, "env.max_turns": 3}
    settings |= {"reward": "auto", "rollout.max_new_tokens": 8, "steps": 4}
    axes = {"mesh.fsdp": fsdp, "mesh.tensor": tensor}
    first, second = on_two_hosts(settings | axes, "two", name=name)
    assert (first[2], second[2]) == (0, 0), first[1] + second[1]
    rljax.train(rljax.load_config(name, settings), "one")
    assert texts(tmp_path / "two") == texts(tmp_path / "one")
    played = {x.name: len(x.read_text()) for x in tmp_path.glob("scored_*")}
    assert played.pop("scored_alone") == sum(played.values()) and len(played) == fsdp


def test_hosts_that_are_given_different_settings_say_so(settings):
    for _, errors, code in on_two_hosts(settings | {"mesh.fsdp": -1}, "run", ["--config.seed=1"]):
        assert code == 2 and "hosts 0 and 1 differ in seed" in errors


@pytest.mark.slow
def test_a_reward_that_fails_on_one_host_ends_both(settings):
    for _, errors, code in on_two_hosts(settings | {"mesh.fsdp": -1}, "run", (), {"BROKEN": "1"}):
        assert code == 2 and "returned 'not a number'" in errors


@pytest.mark.slow
def test_two_hosts_train_and_resume_in_a_bucket(settings):
    settings |= {"lora.rank": 2}
    rljax.train(rljax.load_config("dapo", settings), "one")
    with bucket.serving():
        for steps in (1, 2):
            ended = on_two_hosts(settings | {"mesh.fsdp": -1, "steps": steps}, "gs://runs/pod")
            assert [code for *_, code in ended] == [0, 0], ended
        support.assert_close(Workdir.at("gs://runs/pod").policy(), Workdir.at("one").policy(), 1e-5)
