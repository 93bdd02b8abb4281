"""The early stopping rule of full-batch training."""

import math
from dataclasses import dataclass
from typing import Self

from recbole_spectral.config.train_mode import FullBatchOptions

MIN_EPOCHS = 60  # Until then, the validation score can stay at that of a popularity ranking.
_MAX_FAILED_STAGES = 3
_MAX_FAILED_FIXED_STAGES = 10  # RecBole's default of `stopping_step`.
_MIN_STAGE_GAIN = 0.0025
# From this epoch, a stage has about 40 epochs or more, and two failed ones show a plateau.
_FIRST_LONG_STAGE_EPOCH = 300


@dataclass
class EarlyStopping:
    """Tracks the best validation score, where higher is better.

    Attributes:
        max_failures: Training stops once `failure_count` exceeds this.
        min_gain: A validation fails unless it exceeds the best score by this fraction.
        double_count_epoch: From this epoch count, a failure counts twice.
        best_score: The highest score so far.
        failure_count: The number of consecutive failed validations.
    """

    max_failures: int
    min_gain: float
    double_count_epoch: float = math.inf
    best_score: float = -math.inf
    failure_count: int = 0

    @classmethod
    def from_options(cls, options: FullBatchOptions) -> Self:
        """Use RecBole's rule with an explicit `eval_step`, whose stages do not grow."""
        limit = options.stopping_step
        if (options.eval_step or 0) > 0:
            return cls(_MAX_FAILED_FIXED_STAGES if limit is None else limit, min_gain=0)
        if limit is None:
            return cls(_MAX_FAILED_STAGES, _MIN_STAGE_GAIN, _FIRST_LONG_STAGE_EPOCH)
        return cls(limit, _MIN_STAGE_GAIN)

    def update(self, epoch_count: int, score: float) -> bool:
        """Record a validation score, and return whether it is the best."""
        has_failed = score - self.best_score <= self.min_gain * abs(score)
        if has_failed and epoch_count > MIN_EPOCHS:
            self.failure_count += 2 if epoch_count >= self.double_count_epoch else 1
        else:
            self.failure_count = 0
        self.best_score = max(self.best_score, score)
        return score == self.best_score

    @property
    def should_stop(self) -> bool:
        """Whether too many consecutive validations have failed."""
        return self.failure_count > self.max_failures
