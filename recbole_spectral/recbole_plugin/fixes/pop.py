"""Make RecBole's `Pop` score each item by its number of training rows.

RecBole adds 1 for each training batch that contains the item, even as a sampled negative, so its
counts depend on the batch size and on the seed.
"""

import torch
from recbole.config import Config
from recbole.data.dataset import Dataset
from recbole.data.interaction import Interaction
from recbole.model.general_recommender import Pop

from recbole_spectral.recbole_plugin.patching import AnyCallable, patch


@patch(Pop, "__init__")
def _count_interactions(
    original: AnyCallable, model: Pop, config: Config, dataset: Dataset
) -> None:
    original(model, config, dataset)
    model.item_cnt[:, 0] = dataset.inter_feat[model.ITEM_ID].bincount(minlength=model.n_items)
    model.max_cnt = model.item_cnt.amax(0)


@patch(Pop, "calculate_loss")
def _skip_batch_count(_original: AnyCallable, model: Pop, interaction: Interaction) -> torch.Tensor:
    """Return a zero loss, and leave the counts unchanged."""
    return 0 * model.fake_loss
