import numpy as np
import pytest

from chunkseg.filters.mrf import apply_markov_field


@pytest.mark.parametrize("depth", [1, 30])
def test_markov_field_corrects_most_noisy_labels(depth):
    ground_truth = np.zeros((depth, 60, 60), bool)
    ground_truth[:, 15:45, 15:45] = True
    logits = np.random.default_rng(0).normal(np.where(ground_truth, 2, -2), 2)
    probability = 1 / (1 + np.exp(-logits))
    threshold_error_rate = ((probability > 0.5) != ground_truth).mean()
    assert (apply_markov_field(probability, 1.0, 5) != ground_truth).mean() < 0.15 * threshold_error_rate


def test_markov_field_with_zero_beta_is_threshold():
    probability = np.random.default_rng(0).uniform(-0.2, 1.2, (5, 6, 7)).clip(0, 1)
    assert np.array_equal(apply_markov_field(probability, 0.0, 3), probability > 0.5)
    assert not apply_markov_field(0 * probability, 1.0, 3).any()


def test_markov_field_of_block_with_halo_equals_whole_array():
    probability = np.zeros((30, 31, 47))
    probability[8:, :20, 12:] = np.random.default_rng(0).uniform(0.1, 0.9, (22, 20, 35))
    box, core = np.s_[3:25, 5:27, 7:40], (slice(3, -3),) * 3
    expected = apply_markov_field(probability, 1.0, 3)[box][core]
    assert np.array_equal(apply_markov_field(probability[box], 1.0, 3)[core], expected)
