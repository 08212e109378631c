import contextlib
import json
import os
import pathlib
import signal
import socket
import subprocess
import sys
import types

import jax
import numpy as np
import pytest

from rljax.api import cluster
from rljax.errors import InputError

ROOT = pathlib.Path(__file__).parents[2]
SLURM = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_NODELIST": "127.0.0.1",
    "SLURM_STEP_NUM_NODES": "1",
    "SLURM_NTASKS": "2",
    "SLURM_PROCID": "1",
    "SLURM_LOCALID": "1",
}
HOST = """
import json, signal, sys
import jax
from rljax import hosts
from rljax.api import cluster
from rljax.errors import InputError

cluster.join(**json.loads(sys.argv[1]))
me = jax.process_index()
assert hosts.gather(me) == [0, 1] and jax.device_count() == 2
large = [b"short", bytes(range(256)) * 9000]
assert hosts.gather(large[me]) == large
assert hosts.on_first(lambda: me + 5) == 5
assert hosts.map_shared(lambda x: (x, me), "abc") == [("a", 0), ("b", 0), ("c", 1)]
"""


@pytest.fixture(autouse=True)
def plain_machine(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "CUDA_", "TPU_WORKER", "TPU_PROCESS", "JAX_LOCAL")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "1")
    monkeypatch.setattr(cluster, "_tpu_chips", lambda: 0)
    monkeypatch.setattr(cluster, "_has_gpu", lambda: False)


@pytest.fixture
def started(monkeypatch):
    """The arguments of each start of JAX's runtime, which does not take place."""
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
    return calls


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def two_hosts(program, slurm):
    address, processes = f"127.0.0.1:{free_port()}", []
    with contextlib.ExitStack() as stack:
        for i in range(2):
            variables = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
            options = {"coordinator": address, "num_processes": 2, "process_id": i}
            if slurm:
                options = {"cluster": "slurm"}
                variables |= SLURM | {"SLURM_PROCID": str(i), "SLURM_LOCALID": str(i)}
                variables["JAX_COORDINATOR_PORT"] = address.split(":")[1]
                variables["JAX_COORDINATOR_BIND_ADDRESS"] = address
            process = subprocess.Popen(
                [sys.executable, "-c", HOST + program, json.dumps(options)],
                **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True},
                env=os.environ | variables,
                cwd=ROOT,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def test_hosts_joined_by_flags_exchange_values_and_end_together_when_one_fails():
    program = """
try:
    with hosts.together():
        if me == 0:
            raise InputError("a mistake")
        hosts.meet()
except InputError as error:
    print("told:", error)
with hosts.together():
    1 / (1 - me)
    hosts.meet()
"""
    with two_hosts(program, slurm=False) as processes:
        first, second = (process.communicate(timeout=120) for process in processes)
    assert "told: a mistake" in first[0] and "told: host 0: a mistake" in second[0], first[1]
    assert "HostError: host 1: ZeroDivisionError" in first[1] and "ZeroDivisionError" in second[1]
    assert [process.returncode for process in processes] == [1, 1]


def test_hosts_joined_by_slurm_exchange_values_and_end_on_sigterm():
    program = "hosts.meet(); print('ready', flush=True); signal.pause()"
    with two_hosts(program, slurm=True) as processes:
        for process in processes:
            assert "ready\n" in iter(process.stdout.readline, ""), process.stderr.read()
        for process in reversed(processes):
            process.terminate()
            assert process.wait(timeout=60) == -signal.SIGTERM


def test_a_lone_process_starts_no_runtime_and_keeps_libtpu_off_the_network(started, monkeypatch):
    for name, value in SLURM.items():
        monkeypatch.setenv(name, value)
    for chips, skips in ((4, False), (0, True)):
        monkeypatch.delenv("TPU_SKIP_MDS_QUERY", raising=False)
        monkeypatch.setattr(cluster, "_tpu_chips", lambda chips=chips: chips)
        cluster.join()
        assert ("TPU_SKIP_MDS_QUERY" in os.environ) == skips
    assert not started


def test_flags_turn_detection_off_and_a_pod_uses_only_its_own(started, monkeypatch):
    cluster.join("", "127.0.0.1:1234", 2, 1)
    monkeypatch.setattr(cluster, "_tpu_chips", lambda: 4)
    monkeypatch.setenv("TPU_LIBRARY_PATH", "libtpu.so")
    monkeypatch.delenv("TPU_SKIP_MDS_QUERY")
    cluster.join("tpu")
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "a,b")
    cluster.join("tpu")
    assert [x["cluster_detection_method"] for x in started] == ["deactivate", "gcetpu", "gketpu"]


@pytest.mark.parametrize(
    ("variables", "gpus"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_STEP_NUM_NODES": "2"}, []),
        ({"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, [2, 3]),
        ({"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_PER_TASK": "2"}, []),
        ({"CUDA_VISIBLE_DEVICES": "1"}, []),
        ({}, [1]),
        ({"JAX_LOCAL_DEVICE_IDS": "3"}, None),
    ],
)
def test_slurm_tasks_divide_a_nodes_gpus(variables, gpus, started, monkeypatch):
    for name, value in (SLURM | variables).items():
        monkeypatch.setenv(name, value)
    cluster.join("slurm")
    assert started == [{"cluster_detection_method": "slurm", "local_device_ids": gpus}]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("slrum",), "did you mean 'slurm'"),
        (("slurm",), "must be started by srun: SLURM_JOB_ID is not set"),
        (("tpu",), "this has no TPU"),
        (("tpu", "", None, 0), "leave out --process_id"),
        (("", "127.0.0.1:1234"), "--coordinator also needs --num_processes and --process_id"),
        (("", "", 2, 0), "--num_processes also needs --coordinator$"),
        (("", "127.0.0.1", 2, 0), "must be HOST:PORT"),
        (("", "127.0.0.1:70000", 2, 0), "must be HOST:PORT"),
        (("", "127.0.0.1:1234", 0, 0), "at least 1"),
        (("", "127.0.0.1:1234", 2, 2), "from 0 to 1, not 2"),
    ],
)
def test_mistaken_flags_are_named(arguments, message, started):
    with pytest.raises(InputError, match=message):
        cluster.join(*arguments)


def test_a_taken_port_and_a_started_back_end_are_refused():
    jax.devices()
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(InputError, match="cannot listen at"):
            cluster.join("", address, 1, 0)
    with pytest.raises(InputError, match="JAX has started already"):
        cluster.join("", address, 1, 0)


@pytest.mark.parametrize(
    ("found", "variables", "warning"),
    [
        ("", {"SLURM_NTASKS": "1", "TPU_WORKER_HOSTNAMES": "localhost"}, None),
        ("_has_gpu", {"JAX_PLATFORMS": ""}, "CPU: pip install 'rljax[cuda]'"),
        ("_has_gpu", {"JAX_PLATFORMS": "cpu"}, "unset JAX_PLATFORMS"),
        ("_tpu_chips", {}, "rljax[tpu]"),
        ("", {"SLURM_NTASKS": "4"}, "Slurm has 4 tasks"),
        ("", {"TPU_WORKER_HOSTNAMES": "a,b"}, "The pod has 2 hosts"),
    ],
)
def test_idle_hardware_is_pointed_out(found, variables, warning, monkeypatch, caplog):
    if found:
        monkeypatch.setattr(cluster, found, lambda: 1)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    cluster.warn_if_unused(jax.sharding.Mesh(jax.devices("cpu")[:1], "x"))
    assert [warning in message for message in caplog.messages] == ([True] if warning else [])


def test_a_mesh_on_some_of_the_accelerators_is_pointed_out(monkeypatch, caplog):
    monkeypatch.setattr(jax, "device_count", {"gpu": 8}.get)
    for size in (8, 2):
        devices = np.array([types.SimpleNamespace(platform="gpu")] * size)
        cluster.warn_if_unused(types.SimpleNamespace(devices=devices))
    assert [x.split(":")[0] for x in caplog.messages] == ["The mesh uses 2 of 8 GPUs"]


AWKWARD = ['--a=it\'s "x"', "$(touch made) `touch made`; touch made", "two\nlines", "*", "~", ""]


def launch(folder, script, *arguments, **commands):
    """Runs a script with stand-ins for its commands. `rljax` prints its arguments and fails."""
    commands["rljax"] = "printf '%s\\0' \"$@\"; exit 3"
    for name, body in commands.items():
        (folder / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (folder / name).chmod(0o755)
    variables = {"PATH": f"{folder}:{os.environ['PATH']}", "HOME": str(folder)}
    command = [ROOT / "scripts" / script, *arguments]
    done = subprocess.run(command, env=variables, cwd=folder, capture_output=True, text=True)
    return done.returncode, done.stdout.split("\0")[:-1], done.stderr


def test_the_pod_launcher_gives_every_worker_the_arguments_as_text(tmp_path):
    gcloud = 'echo "${@:1:$#-1}" >&2; last=${!#}; exec bash -c "${last#--command=}"'
    code, seen, said = launch(tmp_path, "launch_pod.sh", "pod", "zone", *AWKWARD, gcloud=gcloud)
    assert (code, seen) == (3, ["train", "--cluster=tpu", *AWKWARD])
    assert said == "compute tpus tpu-vm ssh pod --zone=zone --worker=all\n"
    assert not (tmp_path / "made").exists()
    code, seen, said = launch(tmp_path, "launch_pod.sh", "pod", "--config=c", "--workdir=w")
    assert (code, seen) == (2, []) and said.startswith("usage:")


def test_the_slurm_job_gives_every_task_the_arguments_as_text(tmp_path):
    found = launch(tmp_path, "train.sbatch", *AWKWARD, srun='echo "$1" >&2; exec "${@:2}"')
    assert found == (3, ["train", "--cluster=slurm", *AWKWARD], "--kill-on-bad-exit=1\n")
