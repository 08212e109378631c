import numpy as np
import pytest
import scipy.stats

from rljax.evaluation import held_out
from rljax.evaluation.intervals import mean_interval, paired_interval


@pytest.mark.parametrize("right", [0, 3, 20])
def test_accuracy_has_wilsons_interval(right):
    expected = scipy.stats.binomtest(right, 20).proportion_ci(method="wilson")
    found = mean_interval((np.arange(20) < right).astype(float))
    assert found == pytest.approx((right / 20, *expected))


def test_other_scores_and_paired_gains_have_students():
    before, after = np.random.default_rng(0).random((2, 9))
    alone, paired = scipy.stats.ttest_1samp(before, 0), scipy.stats.ttest_rel(after, before)
    assert mean_interval(before)[1:] == pytest.approx(tuple(alone.confidence_interval()))
    assert paired_interval(before, after)[1:] == pytest.approx(tuple(paired.confidence_interval()))
    assert mean_interval(np.array([0.5])) == (0.5, None, None)


def test_a_comparison_pairs_the_questions_that_both_sides_scored():
    def records(*rewards):
        return [{"question": i // 2, "reward": x, "finished": True} for i, x in enumerate(rewards)]

    found = held_out.compare(records(0, 1, None, 0, None, None), records(1, 1, 1, 1, 0, 0))
    assert (found["questions"], found["before"]["mean"], found["gain"]["mean"]) == (2, 0.25, 0.75)
