"""The thresholds of the median rule."""

import pytest

from recbole_spectral.experiments.search import compute_pruning_thresholds


@pytest.mark.parametrize(("epoch_count", "expected_first_epoch"), [(200, 60), (41, 20), (8, 5)])
def test_warmup_epochs_have_no_threshold(epoch_count, expected_first_epoch):
    curves = [[(epoch, epoch + offset) for epoch in range(epoch_count)] for offset in range(5)]

    thresholds = compute_pruning_thresholds(curves, metric_sign=1, warmup_epochs=60)

    assert thresholds == {epoch: epoch + 2 for epoch in range(expected_first_epoch, epoch_count)}
