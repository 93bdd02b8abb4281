"""Patches for the sampling of negative items in training and in sampled evaluation."""

import numpy as np
from numpy.typing import NDArray
from recbole.config import Config
from recbole.data import utils
from recbole.data.dataloader import NegSampleEvalDataLoader
from recbole.data.dataset import Dataset
from recbole.data.interaction import Interaction
from recbole.sampler.sampler import AbstractSampler

from recbole_spectral.errors import SpectralError
from recbole_spectral.recbole_plugin.data.loaders import UsedItems
from recbole_spectral.recbole_plugin.patching import AnyCallable, patch


def _set_popularity_distribution(sampler: AbstractSampler, items: NDArray) -> None:
    """Make `sampler` draw an item with a probability proportional to count ** `sampler.alpha`.

    An item's count is the number of its occurrences in `items`.
    """
    sampler._get_candidates_list = lambda: items
    sampler.set_distribution("popularity")
    del sampler._get_candidates_list
    # `sampler.prob` has one entry per distinct item. RecBole draws again until an item is a valid
    # negative, so it would loop forever if there is none.
    if isinstance(sampler.used_ids, UsedItems):
        sampler.used_ids.require_negatives(len(sampler.prob))
    elif len(sampler.prob) < 2:
        raise SpectralError(
            f"sampling negatives by popularity for the {sampler.phase} split requires at least "
            f"2 distinct items, got {len(sampler.prob)}"
        )


@patch(utils, "create_samplers")
def _separate_sampler_distributions(
    original: AnyCallable, config: Config, dataset: Dataset, built_datasets: list[Dataset]
) -> tuple[AbstractSampler | None, ...]:
    """Weight training negatives by their popularity in the training split only.

    RecBole builds one distribution from all splits, which leaks the test rows into training.
    """
    train_sampler, *eval_samplers = original(config, dataset, built_datasets)
    if train_sampler is not None and train_sampler.distribution == "popularity":
        _set_popularity_distribution(
            train_sampler, built_datasets[0].inter_feat[dataset.iid_field].numpy()
        )
    for sampler in eval_samplers:
        if sampler is not None and sampler.distribution == "popularity":
            # Reset the exponent, because RecBole also applies `train_neg_sample_args.alpha` to the
            # evaluation samplers.
            sampler.alpha = 1.0
            # Sort the items, because the sampler's draws depend on their order, and loaders reorder
            # the rows in place.
            _set_popularity_distribution(sampler, np.sort(sampler._get_candidates_list()))
    return train_sampler, *eval_samplers


@patch(NegSampleEvalDataLoader, "_neg_sampling")
def _sample_with_user_seed(
    original: AnyCallable, loader: NegSampleEvalDataLoader, rows: Interaction
) -> Interaction:
    """Sample one user's negatives with a seed that depends on `seed`, the split and the user.

    RecBole does not reseed, so it evaluates each model and each epoch on different negatives.
    """
    if loader.neg_sample_args["sample_num"] == "none":
        return original(loader, rows)
    is_test = loader._sampler.phase == "test"
    user = int(rows[loader.uid_field][0])
    # RecBole's samplers use numpy's global generator. Its state is restored afterward, so that
    # evaluation does not change the training negatives.
    previous_random_state = np.random.get_state()
    np.random.seed([loader.config["seed"], is_test, user])
    try:
        return original(loader, rows)
    finally:
        np.random.set_state(previous_random_state)
