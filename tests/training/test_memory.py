import jax
import jax.numpy as jnp
import pytest

import rljax
from rljax.errors import InputError
from rljax.training import memory


def mappings():
    return memory._MAPPINGS.read_bytes().count(b"\n")


@pytest.mark.skipif(not memory._MAPPING_LIMIT.exists(), reason="only Linux has the limit")
def test_a_call_frees_old_programs_only_when_the_mappings_near_their_limit(tmp_path, monkeypatch):
    def call_with_limit(limit):
        (tmp_path / "limit").write_text(f"{limit}\n")
        with pytest.raises(InputError):
            rljax.sample("./absent", "a prompt")

    traces = []
    program = jax.jit(lambda x: traces.append(1) or jnp.sort(jnp.tanh(x @ x)))
    monkeypatch.setattr(memory, "_MAPPING_LIMIT", tmp_path / "limit")
    for size in range(2, 12):
        program(jnp.ones((size, size)))
    call_with_limit(10**6)
    before = mappings()
    call_with_limit(3 * before)
    program(jnp.ones((2, 2)))
    assert len(traces) == 10
    call_with_limit(3 * before // 2)
    assert mappings() < before - 30
