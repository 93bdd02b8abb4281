"""Build a model from a config, and load a checkpoint into a model or a trainer."""

import logging
from types import SimpleNamespace

from recbole.config import Config
from recbole.data.dataloader import AbstractDataLoader
from recbole.data.dataset import Dataset
from recbole.model.abstract_recommender import AbstractRecommender
from recbole.trainer import Trainer
from recbole.utils import ModelType, get_model, init_seed

from recbole_spectral.checkpoint.format import Checkpoint, load_weights
from recbole_spectral.config.values import PathLike
from recbole_spectral.errors import SpectralError
from recbole_spectral.recbole_plugin.acceleration.baselines.item_based import (
    has_delegate,
    should_delegate,
)
from recbole_spectral.recbole_plugin.checkpoint.state import (
    read_run_checkpoint,
    require_same_model,
    require_same_splits,
)
from recbole_spectral.recbole_plugin.config.building import (
    get_builtin_name,
    has_spectral_model,
    is_plugin_config,
)
from recbole_spectral.recbole_plugin.data.splits import DatasetSplits, get_splits
from recbole_spectral.recbole_plugin.evaluation import collection
from recbole_spectral.recbole_plugin.models import ensure_fit_state
from recbole_spectral.runtime.devices import CPU
from recbole_spectral.runtime.memory import require_memory

logger = logging.getLogger(__name__)
# The peak memory in bytes per matrix entry of the models that invert an (n_items, n_items) matrix.
_BYTES_PER_ITEM_PAIR = {"EASE": 28, "ADMMSLIM": 48}
_BYTES_PER_WEIGHT = 4  # float32
# The number of values that training stores per weight: the weight, its gradient and the optimizer's
# state. Any other `learner` is assumed to store as many as Adam.
_WEIGHT_COPIES_BY_LEARNER = {"sgd": 2, "adagrad": 3, "rmsprop": 3}
_ADAM_WEIGHT_COPIES = 4
# The attributes of a trainer that `reset_trainer` preserves.
_PRESERVED_ATTRIBUTES = ("saved_model_file", "best_valid_score", "best_valid_result", "best_epoch")


def validate_topk(trainer: Trainer, eval_data: AbstractDataLoader) -> None:
    """Raise SpectralError if a top-K metric has a K above the number of items."""
    dataset = eval_data.dataset
    if not (dataset.iid_field and collection.needs_items(trainer.eval_collector)):
        return
    item_count = dataset.item_num - 1
    # Under RecBole's entry points, K may be one higher, because RecBole ranks the padding index as
    # an item.
    limit = item_count if is_plugin_config(trainer.config) else item_count + 1
    k = max(trainer.eval_collector.topk)
    if k > limit:
        raise SpectralError(
            f"topk must be at most {limit}, got {k}: {dataset.dataset_name} has {item_count} items"
        )


def _require_builtin_memory(config: Config, dataset: Dataset, for_training: bool) -> None:
    """Raise an error if a builtin model's item-item matrix or embeddings exceed the memory."""
    name = get_builtin_name(config)
    has_embeddings = config.internal_config_dict.get("embedding_size") and dataset.uid_field
    if name in _BYTES_PER_ITEM_PAIR and not should_delegate(config.model_class, config):
        byte_count = _BYTES_PER_ITEM_PAIR[name] * dataset.item_num**2
        require_memory(byte_count, CPU, name, "keep fewer items with item_inter_num_interval")
    elif name and has_embeddings and isinstance(config["embedding_size"], int):
        row_count = dataset.item_num
        if config["MODEL_TYPE"] == ModelType.GENERAL:
            row_count += dataset.user_num
        byte_count = _BYTES_PER_WEIGHT * row_count * config["embedding_size"]
        if for_training:
            byte_count *= _WEIGHT_COPIES_BY_LEARNER.get(config["learner"], _ADAM_WEIGHT_COPIES)
        require_memory(byte_count, config["device"], name, "lower embedding_size")


def create_model(
    config: Config,
    splits: DatasetSplits,
    refitted: bool = False,
    for_training: bool = True,
    model: AbstractRecommender | None = None,
) -> AbstractRecommender:
    """Construct the configured model on its device, seeded as in `run_recbole`.

    Args:
        config: Selects the model and its options.
        splits: Provides the training data.
        refitted: Construct the model on train + valid instead of train.
        for_training: Include the gradients and the optimizer's state in the memory check.
        model: An instance to reinitialize in place. By default, a new one is created.
    """
    _require_builtin_memory(config, splits.full_dataset, for_training)
    init_seed(config["seed"] + config["local_rank"], config["reproducibility"])
    if model is None:
        # `config.model` is the name at construction. A program can assign `config["model"]` later.
        is_name_unchanged = config["model"] == config.model
        model_class = config.model_class if is_name_unchanged else get_model(config["model"])
        model = model_class.__new__(model_class)
    vars(model).clear()
    type(model).__init__(model, config, splits.get_training_data(refitted))
    if config["item_features"] and not (has_spectral_model(config) or has_delegate(model)):
        logger.warning("%s does not score from item_features", config["model"])
    ensure_fit_state(model)
    model.fit_state.is_refitted = refitted
    return model.to(config["device"])


def load_model(
    checkpoint: Checkpoint, config: Config, splits: DatasetSplits
) -> AbstractRecommender:
    """Construct the model of `checkpoint` on the data that it was fitted on, and load its weights.

    Raises:
        SpectralError: `config` or `splits` does not match the checkpoint.
    """
    require_same_model(checkpoint, config)
    require_same_splits(checkpoint, splits)
    model = create_model(config, splits, checkpoint.get("refitted", False), for_training=False)
    load_weights(model, checkpoint)
    return model


def reset_trainer(trainer: Trainer, splits: DatasetSplits, refitted: bool) -> None:
    """Reinitialize the trainer and its model in place, so the caller's references stay valid."""
    create_model(trainer.config, splits, refitted, model=trainer.model)
    preserved = {name: getattr(trainer, name) for name in _PRESERVED_ATTRIBUTES}
    trainer.tensorboard.close()
    type(trainer).__init__(trainer, trainer.config, trainer.model)
    vars(trainer).update(preserved)


def read_trainer_checkpoint(trainer: Trainer, path: PathLike) -> Checkpoint:
    """Read a run's checkpoint, and require that it matches the trainer's model."""
    checkpoint = read_run_checkpoint(path, trust_pickle=trainer.config["trust_pickle"] is True)
    require_same_model(checkpoint, trainer.config)
    return checkpoint


def load_checkpoint(trainer: Trainer, checkpoint: Checkpoint, splits: DatasetSplits | None) -> None:
    """Load the weights of `checkpoint` into the trainer's model.

    If `splits` is not None, it must match the checkpoint's fingerprint. The model is then also
    rebuilt on the checkpoint's training data if it differs: train + valid for a refit, and train
    otherwise.
    """
    require_same_splits(checkpoint, splits)
    refitted = checkpoint.get("refitted", False)
    if splits and refitted != trainer.model.fit_state.is_refitted:
        reset_trainer(trainer, splits, refitted)
    load_weights(trainer.model, checkpoint)


def prepare_evaluation(
    trainer: Trainer,
    eval_data: AbstractDataLoader,
    load_best_model: bool,
    model_file: PathLike | None,
) -> None:
    """Validate `topk`, load a checkpoint, and set up the trainer's collector.

    The parameters are those of `Trainer.evaluate`.
    """
    splits = get_splits(eval_data.dataset)
    validate_topk(trainer, eval_data)
    if load_best_model:
        path = model_file or trainer.saved_model_file
        # No variable references the checkpoint, so it is freed once its weights are loaded.
        load_checkpoint(trainer, read_trainer_checkpoint(trainer, path), splits)
    collector = trainer.eval_collector  # `load_checkpoint` can replace it.
    # The popularity metrics read the training data, which RecBole collects only in `fit`.
    if splits and not collector.has_training_data:
        training_data = splits.get_training_data(trainer.model.fit_state.is_refitted)
        collector.data_collect(SimpleNamespace(dataset=training_data))
    collector.requests = collection.create_requests(collector, trainer.model)
