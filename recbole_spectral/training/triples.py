"""Batches of (user, positive item, negative item) triples, sampled for one epoch at a time."""

import math
from collections.abc import Callable, Iterator

import scipy.sparse as sp
import torch
from torch import Tensor

from recbole_spectral.config.model_options import AdjNormOptions
from recbole_spectral.config.training_options import TrainingOptions
from recbole_spectral.models.base import SpectralModel
from recbole_spectral.runtime.memory import require_memory
from recbole_spectral.runtime.threads import make_slices
from recbole_spectral.training.sampling import TripleSampler, get_negative_exponent

_BYTES_PER_NEGATIVE = 40  # Sampling allocates five int64 tensors of the same shape.
# Receives users and positives of shape (batch,), and candidate negatives of shape
# (candidates, batch). Returns the scores of the candidate negatives.
type CandidateScorer = Callable[[Tensor, Tensor, Tensor], Tensor]


class TripleBatcher:
    """Divides an epoch's triples into batches, as RecBole's `train_neg_sample_args` specifies.

    Attributes:
        shuffle: Whether `train_sampling: interaction` shuffles the pairs.
        positives_per_batch: The number of (user, positive item) pairs in a batch. Each occurs in
            `sample_num` triples.
    """

    def __init__(
        self,
        history: sp.csr_array,
        model_options: AdjNormOptions,
        training_options: TrainingOptions,
        device: torch.device,
    ) -> None:
        negative_sampling = training_options.train_neg_sample_args
        assert negative_sampling
        degree_exponent = get_negative_exponent(model_options, training_options)
        self._sampler = TripleSampler(history, device, degree_exponent)
        self._device = device
        self._samples_by_user = model_options.train_sampling == "user"
        self._negative_count = negative_sampling.sample_num
        self._candidate_count = negative_sampling.candidate_num if negative_sampling.dynamic else 1
        self.shuffle = training_options.shuffle
        self.positives_per_batch = max(1, training_options.train_batch_size // self._negative_count)

    def count_batches(self, world_size: int = 1) -> int:
        """Return the number of batches per epoch in each of `world_size` processes."""
        sampler = self._sampler
        pairs = sampler.entry_users if self._samples_by_user else sampler.eligible_entries
        return math.ceil(len(pairs) / (self.positives_per_batch * world_size))

    def iter_epoch(
        self,
        seed_generator: torch.Generator,
        scorer: CandidateScorer,
        rank: int = 0,
        world_size: int = 1,
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield the users, positives and negatives of each batch.

        Args:
            seed_generator: The CPU generator that draws the epoch's seed.
            scorer: Scores the candidates of dynamic negative sampling, which keeps the best one.
            rank: The index of this process in distributed training.
            world_size: The number of processes that divide the epoch equally.
        """
        seed = int(torch.randint(2**62, (), generator=seed_generator))
        generator = torch.Generator(self._device).manual_seed(seed)
        users, items = self._sample_positives(generator, rank, world_size)
        require_memory(
            _BYTES_PER_NEGATIVE * len(users) * self._negative_count * self._candidate_count,
            self._device,
            "sampling an epoch's negatives",
            "lower sample_num or candidate_num in train_neg_sample_args",
        )
        negatives = self._sampler.sample_negatives(
            users.repeat(self._candidate_count, self._negative_count, 1), generator
        )
        for rows in make_slices(len(users), self.positives_per_batch):
            batch_users = users[rows].repeat(self._negative_count)
            positives = items[rows].repeat(self._negative_count)
            candidates = negatives[:, :, rows].flatten(1)
            if self._candidate_count > 1:
                with torch.no_grad():
                    hardest = scorer(batch_users, positives, candidates).argmax(0, keepdim=True)
                candidates = candidates.gather(0, hardest)
            yield batch_users, positives, candidates[0]

    def _sample_positives(
        self, generator: torch.Generator, rank: int, world_size: int
    ) -> tuple[Tensor, Tensor]:
        if self._samples_by_user:
            users, items = self._sampler.sample_by_user(generator)
        else:
            users, items = self._sampler.sample_by_interaction(generator if self.shuffle else None)
        if world_size <= 1:
            return users, items
        # The indices wrap around, so that all processes have the same number of batches.
        rows = torch.arange(rank, len(users) + rank, world_size, device=self._device) % len(users)
        return users[rows], items[rows]


def score_candidates(
    model: SpectralModel, users: Tensor, _positives: Tensor, candidates: Tensor
) -> Tensor:
    """Score items of shape (candidates, batch) by the dot products of the model's factors."""
    user_factors, item_factors = model.get_factors()
    return (user_factors[users] * item_factors[candidates]).sum(2)
