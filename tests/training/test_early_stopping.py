"""The number of failed stages after which full-batch training stops."""

import pytest

from recbole_spectral.config.train_mode import FullBatchOptions
from recbole_spectral.training.early_stopping import EarlyStopping


@pytest.mark.parametrize(
    ("keys", "best_epoch", "expected_stage_count"),
    [
        ({}, 100, 4),
        ({}, 400, 2),
        ({}, 10, 9),  # The five stages up to epoch 60 do not count.
        ({"stopping_step": 3}, 400, 4),
        ({"eval_step": 10}, 400, 11),
    ],
)
def test_plateau_stops_after_expected_stage_count(keys, best_epoch, expected_stage_count):
    options = FullBatchOptions(training=None, **keys)
    stopping = EarlyStopping.from_options(options)
    assert stopping.update(best_epoch, 0.5)

    stage_count = 0
    while not stopping.should_stop:
        stage_count += 1
        assert not stopping.update(best_epoch + 10 * stage_count, 0.4)

    assert stage_count == expected_stage_count
