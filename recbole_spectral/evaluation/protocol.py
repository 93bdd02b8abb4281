"""The evaluation protocol: which items are masked, and which count as relevant."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from recbole_spectral.data.csr import build_binary_matrix, compute_degrees
from recbole_spectral.ranking.fallback import PopularityFallback

ProtocolCounts = dict[str, Any]  # The protocol's name, and counts of users and pairs.

_DESCRIPTIONS = {
    "repeats": (
        "Protocol: repeats, with nothing masked. {users:,} users and {answers:,} relevant pairs, "
        "of which {repeated_answers:,} also occur in an earlier split. "
    ),
    "new items": (
        "Protocol: new items, with each user's history masked. {users:,} users and {answers:,} "
        "relevant pairs. Excluded: {repeated_answers:,} pairs that occur in an earlier split, and "
        "{users_without_answer:,} users with no other pairs. "
    ),
}
_COLD_USER_DESCRIPTION = (
    "{users_without_training:,} users have no training rows, and get the popularity fallback."
)


@dataclass(frozen=True)
class GroundTruth:
    """The ground truth of one split, as binary (users, items) matrices.

    Attributes:
        pairs: The pairs of the evaluated split.
        earlier_pairs: The pairs of the earlier splits. The mask depends only on them, so it leaks
            nothing about the evaluated split.
        repeatable: Whether an earlier pair can be recommended again.
    """

    pairs: sp.csr_array
    earlier_pairs: sp.csr_array
    repeatable: bool

    @cached_property
    def masked(self) -> sp.csr_array:
        """The pairs that are never recommended."""
        if self.repeatable:
            return build_binary_matrix([], [], self.pairs.shape)
        return self.earlier_pairs

    @cached_property
    def relevant(self) -> sp.csr_array:
        """The pairs that count as relevant: those of the split that are not masked."""
        return self.pairs > self.masked

    def compute_counts(self, fallback: PopularityFallback | None) -> ProtocolCounts:
        """Return the counts that a result reports under `protocol`.

        In the keys, an "answer" is a relevant pair. "repeated_answers" counts the pairs of this
        split that also occur in an earlier split, whether or not they are masked.
        """
        has_pairs = compute_degrees(self.pairs)[0] > 0
        is_evaluated = compute_degrees(self.relevant)[0] > 0
        is_cold = fallback.is_cold.numpy() if fallback else False
        return {
            "protocol": "repeats" if self.repeatable else "new items",
            "users": int(np.count_nonzero(is_evaluated)),
            "answers": self.relevant.nnz,
            "repeated_answers": self.pairs.multiply(self.earlier_pairs).nnz,
            "users_without_answer": int(np.count_nonzero(has_pairs & ~is_evaluated)),
            "users_without_training": int(np.count_nonzero(is_evaluated & is_cold)),
        }


def describe_protocol(counts: Mapping[str, Any]) -> str:
    """Format the result of `GroundTruth.compute_counts` as text."""
    return (_DESCRIPTIONS[counts["protocol"]] + _COLD_USER_DESCRIPTION).format_map(counts)
