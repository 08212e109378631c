import jax
import numpy as np
import pytest

from rljax import advantages

ESTIMATORS = [advantages.grpo, advantages.dr_grpo, advantages.lite_ppo, advantages.rloo]


def by_hand(estimator, rewards, groups):
    result = np.zeros(len(rewards))
    scored = ~np.isnan(rewards)
    for i in np.flatnonzero(scored):
        group = rewards[scored & (groups == groups[i])]
        if len(group) > 1:
            centred = rewards[i] - group.mean()
            result[i] = {
                advantages.grpo: centred / (group.std(ddof=1) + 1e-6),
                advantages.dr_grpo: centred,
                advantages.lite_ppo: centred / (rewards[scored].std(ddof=1) + 1e-6),
                advantages.rloo: rewards[i] - (group.sum() - rewards[i]) / (len(group) - 1),
            }[estimator]
    return result


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_interleaved_uneven_groups_with_unscored_members_match_a_loop(estimator):
    for seed in range(10):
        random = np.random.default_rng(seed)
        groups = random.choice([-3, 0, 7, 10**6, 41], 16)
        rewards = np.where(random.random(16) < 0.2, np.nan, random.normal(size=16))
        found = jax.jit(estimator)(rewards, groups)
        np.testing.assert_allclose(found, by_hand(estimator, rewards, groups), atol=2e-5)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_groups_that_span_devices_give_the_same_advantages(estimator):
    rewards, groups = np.random.default_rng(0).normal(size=16), np.arange(16) % 2
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")
    split = jax.device_put((rewards, groups), jax.NamedSharding(mesh, jax.P("x")))
    expected = by_hand(estimator, rewards, groups)
    np.testing.assert_allclose(jax.jit(estimator)(*split), expected, atol=1e-5)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("reward", [0.35, 0.1, 1e6 / 3, np.nan])
def test_equal_rewards_give_exactly_zero(estimator, reward):
    assert not np.asarray(jax.jit(estimator)(np.full(8, reward), np.arange(8) // 7)).any()


def test_one_success_among_four():
    rewards, groups = [1, 0, 0, 0], [5, 5, 5, 5]
    np.testing.assert_allclose(advantages.grpo(rewards, groups), [1.5, -0.5, -0.5, -0.5], atol=1e-5)
    np.testing.assert_allclose(advantages.dr_grpo(rewards, groups), [0.75, -0.25, -0.25, -0.25])
    np.testing.assert_allclose(advantages.rloo(rewards, groups), [1, -1 / 3, -1 / 3, -1 / 3])


def test_seven_against_one_stays_bounded():
    rewards, groups = np.array([0.35] * 7 + [1.0]), np.zeros(8, int)
    assert advantages.rloo(rewards, groups)[-1] == pytest.approx(0.65)
    assert advantages.grpo(rewards, groups)[-1] == pytest.approx(7 / 8**0.5, abs=1e-4)


def test_only_scored_differences_make_a_group_vary():
    found = advantages.varies([1, 1, 0, 1, np.nan, 2], [0, 0, 1, 1, 2, 2])
    assert found.tolist() == [False, False, True, True, False, False]
