"""Make RecBole's EASE and ItemKNN delegate to the classes in `models.item_based`.

RecBole's EASE inverts a dense matrix out of place. Its ItemKNN computes similarities item by item
and stores the scores of all users. The delegate computes the same weights faster, scores on demand,
and is the model that `Recommender` serves.
"""

from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from recbole.config import Config
from recbole.data.dataset import Dataset
from recbole.data.interaction import Interaction
from recbole.model.abstract_recommender import AbstractRecommender, GeneralRecommender
from recbole.model.general_recommender import EASE, ItemKNN
from torch import Tensor

from recbole_spectral.config.registry import MODEL_SPECS
from recbole_spectral.data.csr import to_count_matrix
from recbole_spectral.recbole_plugin.acceleration.baselines import is_acceleration_enabled
from recbole_spectral.recbole_plugin.config.building import is_plugin_config
from recbole_spectral.recbole_plugin.data.extraction import extract_interactions
from recbole_spectral.recbole_plugin.data.item_features import get_item_features, get_item_map
from recbole_spectral.recbole_plugin.models import score_pairs
from recbole_spectral.recbole_plugin.patching import AnyCallable, patch
from recbole_spectral.runtime.devices import CPU


def has_delegate(model: AbstractRecommender) -> bool:
    """Return whether `model` forwards its work to the `ClosedFormModel` in `model.delegate`."""
    return "delegate" in vars(model)


def should_delegate(model_class: type, config: Config) -> bool:
    """Return whether an instance of `model_class` gets a delegate under `config`.

    Subclasses of EASE and ItemKNN get none, and neither does ItemKNN with `knn_method: user`.
    """
    return (
        is_acceleration_enabled(config)
        and model_class in (EASE, ItemKNN)
        and config["knn_method"] in (None, "item")
    )


@patch(EASE, "__init__")
@patch(ItemKNN, "__init__")
def _create_delegate(
    original: AnyCallable, model: EASE | ItemKNN, config: Config, dataset: Dataset
) -> None:
    """Create the delegate instead of running RecBole's constructor, which fits the model."""
    if not should_delegate(type(model), config):
        original(model, config, dataset)
        return
    GeneralRecommender.__init__(model, config, dataset)
    delegate_class = MODEL_SPECS[type(model).__name__].model_class
    options = delegate_class.options_class.from_config(config)
    delegate = delegate_class(extract_interactions(dataset), options, CPU, 0)
    if features := get_item_features(dataset):
        delegate.set_item_features(features, get_item_map(dataset))
    vars(model)["delegate"] = delegate  # Not a submodule, so `state_dict` keeps RecBole's keys.
    placeholder_name = "dummy_param" if isinstance(model, EASE) else "fake_loss"
    setattr(model, placeholder_name, torch.nn.Parameter(torch.zeros(1)))
    model.interaction_matrix = sp.csr_matrix(to_count_matrix(delegate.interactions))
    # A RecBole program expects a fitted model after construction. The plugin's commands defer the
    # fit to the training epoch, because they may load weights or refit instead.
    if not is_plugin_config(config):
        _fit_delegate(model)


def _fit_delegate(model: EASE | ItemKNN) -> None:
    """Fit the delegate unless it is fitted, and expose its weights under RecBole's attribute."""
    model.delegate.fit()
    if isinstance(model, EASE):
        model.item_similarity = model.delegate.weights.numpy().view(np.matrix)
    else:
        model.w = sp.csc_matrix(model.delegate.get_weight_matrix())


@patch(EASE, "calculate_loss", only_if=has_delegate)
@patch(ItemKNN, "calculate_loss", only_if=has_delegate)
def _fit_in_first_step(
    original: AnyCallable, model: EASE | ItemKNN, interaction: Interaction
) -> Tensor:
    """Run the fit that `_create_delegate` has deferred. RecBole's loss is a constant."""
    if not model.delegate.fitted:
        _fit_delegate(model)
    return original(model, interaction)


@patch(EASE, "other_parameter", only_if=has_delegate)
@patch(ItemKNN, "other_parameter", only_if=has_delegate)
def _save_delegate_weights(_original: AnyCallable, model: EASE | ItemKNN) -> dict[str, Any]:
    """Return the delegate's tensors instead of RecBole's matrices, which require pickle."""
    model.delegate.fit()
    return model.delegate.other_parameter()


@patch(EASE, "load_other_parameter")
@patch(ItemKNN, "load_other_parameter")
def _load_delegate_weights(
    original: AnyCallable, model: EASE | ItemKNN, parameters: dict[str, Any] | None
) -> None:
    """Load `parameters` if they were saved by the implementation that `model` uses.

    The implementation is either the delegate or RecBole's. The other one's parameters are ignored,
    and the model computes its weights from the training data instead.
    """
    is_from_delegate = "weights" in (parameters or ())
    if is_from_delegate and has_delegate(model):
        model.delegate.load_other_parameter(parameters)
        model.delegate.fitted.fill_(True)
        _fit_delegate(model)
    elif not (is_from_delegate or has_delegate(model)):
        original(model, parameters)


@patch(EASE, "full_sort_predict", only_if=has_delegate)
@patch(ItemKNN, "full_sort_predict", only_if=has_delegate)
def _score_all_items(
    _original: AnyCallable, model: EASE | ItemKNN, interaction: Interaction
) -> Tensor:
    scorer = model.delegate.create_user_scorer(interaction[model.USER_ID])
    return scorer.compute_scores(slice(None)).view(-1).to(model.device)


@patch(EASE, "predict", only_if=has_delegate)
@patch(ItemKNN, "predict", only_if=has_delegate)
def _score_pairs(_original: AnyCallable, model: EASE | ItemKNN, interaction: Interaction) -> Tensor:
    users, items = (interaction[field].cpu() for field in (model.USER_ID, model.ITEM_ID))
    return score_pairs(model.delegate, users, items).to(model.device)
