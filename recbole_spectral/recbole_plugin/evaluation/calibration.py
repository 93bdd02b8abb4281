"""Calibrate a trainer's model on a RecBole loader.

Calibration selects the reranking parameters of a fitted model by evaluating candidate values on
data that it has not seen. These parameters are the debiasing strength of PC or MACR, and
the novelty setting that meets `novelty_cost` or `novelty_target`.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, override

import torch
from numpy.typing import NDArray
from recbole.config import Config
from recbole.data.dataloader import AbstractDataLoader
from recbole.data.interaction import Interaction
from recbole.trainer import Trainer
from torch import Tensor

from recbole_spectral.config.novelty_options import NoveltyOptions
from recbole_spectral.errors import SpectralError
from recbole_spectral.evaluation.results import LabeledItems
from recbole_spectral.models.validation import ValidationData, sample_user_indices
from recbole_spectral.ranking.request import TopKRequest
from recbole_spectral.ranking.scorer import Scorer, UserRows
from recbole_spectral.recbole_plugin.config.building import has_spectral_model
from recbole_spectral.recbole_plugin.data.loaders import get_ground_truth
from recbole_spectral.recbole_plugin.evaluation import collection
from recbole_spectral.recbole_plugin.evaluation.metrics import DEGREES_KEY
from recbole_spectral.recbole_plugin.evaluation.recommender import (
    LoaderRecommender,
    supports_batch_ranking,
)
from recbole_spectral.recbole_plugin.training.model_building import prepare_evaluation
from recbole_spectral.training.calibration import calibrate


def calibrate_on_loader(trainer: Trainer, valid_data: AbstractDataLoader | None) -> None:
    """Calibrate the debiasing strength and the novelty setting of `trainer.model`.

    Calibration uses `valid_data`. If that is empty or the model was refitted on it,
    `calibrate` receives no validation data and uses a holdout of the training data.
    """
    validation_data = None
    if valid_data and not trainer.model.fit_state.is_refitted:
        # Only the debiasing search reads the ground truth, which a user-defined loader can lack.
        ground_truth: Any = get_ground_truth(valid_data)
        validation_data = _LoaderValidationData(trainer.model, ground_truth, trainer, valid_data)
    else:
        require_holdout_support(trainer.config)
    if valid_data:  # After loading a checkpoint, `eval_collector.caps` is not yet set.
        prepare_evaluation(trainer, valid_data, load_best_model=False, model_file=None)
    calibrate(trainer.model, trainer.config, validation_data, trainer.eval_collector.caps)


def require_holdout_support(config: Config) -> None:
    """Raise SpectralError if the novelty options need a holdout that the model cannot use.

    Without validation data, calibration sets a holdout of the training data aside and fits a second
    model on the remainder, which only a `SpectralModel` supports.
    """
    options = NoveltyOptions.from_config(config)
    if options.needs_validation_data and not has_spectral_model(config):
        raise SpectralError(
            f"{', '.join(options.get_explicit_values())} requires validation data that "
            f"{config['model']} was not fitted on, but there is none: set novelty_price instead"
        )


@torch.no_grad()
def recommend_to_loader(
    trainer: Trainer,
    loader: AbstractDataLoader,
    requests: Sequence[TopKRequest],
    seed: int | None = None,
) -> list[LabeledItems]:
    """Recommend items to the users of `loader`, and label each item as relevant or not.

    The candidate items are those of the loader's `eval_args.mode`: all items or sampled negatives.
    As a side effect, `trainer.eval_collector` stores the user and item degrees of the training
    data under `DEGREES_KEY`.

    Args:
        trainer: The trainer whose model computes the scores.
        loader: The validation or test loader.
        requests: The list lengths and reranking settings to evaluate.
        seed: If set, and the loader supports batch ranking, only a random sample of its users is
            evaluated. Otherwise all users are.

    Returns:
        The labeled recommendations of each element of `requests`.
    """
    collection.enable_details(trainer.eval_collector)
    prepare_evaluation(trainer, loader, load_best_model=False, model_file=None)
    if not supports_batch_ranking(loader):
        return [_run_builtin_loop(trainer, loader, request) for request in requests]
    loader_positions: UserRows = (
        slice(None) if seed is None else sample_user_indices(len(loader.uid_list), seed)
    )
    recommender = LoaderRecommender.from_trainer(trainer, loader, requests)
    users = loader.uid_list[loader_positions].numpy()
    return [
        LabeledItems.from_matrix(items, loader.uid2positive_item.matrix, users)
        for items in recommender(loader_positions, trainer.config["show_progress"])
    ]


def _run_builtin_loop(
    trainer: Trainer, loader: AbstractDataLoader, request: TopKRequest
) -> LabeledItems:
    """Return the labeled items for `request`, collected with RecBole's evaluation loop.

    The loop runs on a copy of the trainer that computes no metric. `single_spec` is set on the
    copy, so that RecBole does not combine metrics across processes.
    """
    batches = []
    collector = copy.copy(trainer.eval_collector)

    def collect_batch(scores: Tensor, interaction: Interaction, *relevant_pairs: Tensor) -> None:
        collection.apply_fallback(collector, scores, interaction)
        batches.extend(collection.rank_and_label(scores, [request], *relevant_pairs))

    collector.eval_batch_collect = collect_batch
    proxy = copy.copy(trainer)
    proxy.eval_collector = collector
    proxy.evaluator = SimpleNamespace(evaluate=lambda _: {})
    proxy.config = copy.copy(trainer.config)
    proxy.config.final_config_dict = trainer.config.final_config_dict | {"single_spec": True}
    proxy.evaluate(loader, load_best_model=False)
    return LabeledItems.concatenate(batches)


@dataclass
class _LoaderValidationData(ValidationData):
    """Validation with RecBole's loaders, which supports sampled negatives and sequential models."""

    trainer: Trainer
    loader: AbstractDataLoader

    @override
    def compute_degrees(self) -> tuple[NDArray, NDArray]:
        return self.trainer.eval_collector.data_struct.get(DEGREES_KEY)

    @override
    def create_scorer(self, users: Tensor) -> Scorer:
        return self.trainer.model.eval().create_evaluation_scorer(users)

    @override
    def sample_recommendations(self, requests: Sequence[TopKRequest]) -> list[LabeledItems]:
        return recommend_to_loader(self.trainer, self.loader, requests, self.trainer.config["seed"])
