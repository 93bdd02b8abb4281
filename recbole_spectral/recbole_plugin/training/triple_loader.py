"""The training loader of a `TrainableModel`."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, override

import torch
from recbole.config import Config
from recbole.data.dataloader import TrainDataLoader
from recbole.data.interaction import Interaction
from torch import Tensor

from recbole_spectral.config.training_options import TrainingOptions
from recbole_spectral.recbole_plugin.data.extraction import extract_binary_matrix
from recbole_spectral.training.triples import TripleBatcher, score_candidates

# These properties depend on the config and the device, so pickling and `update_config` drop them.
_CACHED_PROPERTIES = ("_batcher", "_row_index")


class TripleLoader(TrainDataLoader):
    """A loader of (user, positive item, negative item) triples.

    It samples all negatives of an epoch on the model's device. RecBole's loader samples each batch
    on the CPU and checks it against Python sets.
    """

    @cached_property
    def _batcher(self) -> TripleBatcher:
        config = self.config
        batcher = TripleBatcher(
            extract_binary_matrix(self._dataset),
            config.model_class.options_class.from_config(config),
            TrainingOptions.from_config(config),
            config["device"],
        )
        batcher.shuffle = self.shuffle
        return batcher

    @override
    def __len__(self) -> int:
        self._batcher.positives_per_batch = self.step  # `set_batch_size` changes `step`.
        return self._batcher.count_batches(self.config["world_size"] or 1)

    @override
    def __iter__(self) -> Iterator[Interaction]:
        """Yield batches with the columns and the layout of RecBole's TrainDataLoader."""
        for users, positives, negatives in self._sample_triples():
            positive_count = len(users) // self.neg_sample_num
            rows = self._get_rows(users[:positive_count], positives[:positive_count])
            yield self.sampling_func(self.transform(self._dataset, rows), negatives.cpu())

    def iter_index_batches(self) -> Iterator[Interaction]:
        """Yield only the columns that the bundled loss reads, without leaving the device."""
        fields = self.uid_field, self.iid_field, self.neg_item_id
        for triple in self._sample_triples():
            yield self.transform(self._dataset, Interaction(dict(zip(fields, triple, strict=True))))

    def _sample_triples(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        self._batcher.positives_per_batch = self.step
        if self.config["single_spec"]:
            return self._batcher.iter_epoch(self.generator, self._score_candidates)
        rank = torch.distributed.get_rank()
        return self._batcher.iter_epoch(
            self.generator, self._score_candidates, rank, self.config["world_size"]
        )

    def _score_candidates(self, users: Tensor, positives: Tensor, candidates: Tensor) -> Tensor:
        """Score candidate negatives of shape (candidate_num, batch_size) for dynamic sampling."""
        if not self.model.has_override("predict"):
            return score_candidates(self.model, users, positives, candidates)
        pairs = self._get_rows(users, positives).repeat(len(candidates))
        pairs[self.iid_field] = candidates.flatten().cpu()
        return self.model.predict(self._dataset.join(pairs).to(users.device)).view_as(candidates)

    def _compute_pair_keys(self, users: Tensor, items: Tensor) -> Tensor:
        """Return an integer for each (user, item) pair that is unique to that pair."""
        return users.cpu() * self._dataset.item_num + items.cpu()

    @cached_property
    def _row_index(self) -> tuple[Tensor, Tensor]:
        """The sorted keys of the dataset's (user, item) pairs, and the row of each key."""
        rows = self._dataset.inter_feat
        return self._compute_pair_keys(rows[self.uid_field], rows[self.iid_field]).sort(stable=True)

    def _get_rows(self, users: Tensor, items: Tensor) -> Interaction:
        """Return each pair's last row in the dataset, joined with the user and item features."""
        keys, rows = self._row_index
        ends = torch.searchsorted(keys, self._compute_pair_keys(users, items), right=True)
        return self._dataset[rows[ends - 1]]

    @override
    def update_config(self, config: Config) -> None:
        super().update_config(config)
        for name in _CACHED_PROPERTIES:
            self.__dict__.pop(name, None)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in _CACHED_PROPERTIES}
