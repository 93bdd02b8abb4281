"""The trainers of the plugin's models, and the selection of a trainer for any model."""

from functools import cache
from typing import Any, override

import torch
from recbole.config import Config
from recbole.data.dataloader import AbstractDataLoader
from recbole.data.interaction import Interaction
from recbole.model.abstract_recommender import AbstractRecommender
from recbole.trainer import Trainer
from recbole.utils import get_trainer
from torch import Tensor

from recbole_spectral.config.train_mode import (
    EXPLICIT_KEYS,
    FULL_BATCH,
    record_explicit_keys,
    resolve_train_mode,
)
from recbole_spectral.config.training_options import TrainingOptions
from recbole_spectral.errors import SpectralError
from recbole_spectral.math.rowwise_adam import RowwiseAdam
from recbole_spectral.models.base import ClosedFormModel, SpectralModel, TrainableModel
from recbole_spectral.models.overrides import reject_closed_form_loss
from recbole_spectral.recbole_plugin.config.building import has_spectral_model
from recbole_spectral.recbole_plugin.evaluation.calibration import calibrate_on_loader
from recbole_spectral.recbole_plugin.evaluation.trainer import BatchEvaluationTrainer
from recbole_spectral.recbole_plugin.patching import AnyCallable
from recbole_spectral.recbole_plugin.training.triple_loader import TripleLoader
from recbole_spectral.training.mini_batch import EpochRunner, create_optimizer
from recbole_spectral.training.steps import TensorBatch


class _SpectralTrainer(BatchEvaluationTrainer):
    """The base class of the trainers of a `SpectralModel`."""

    def __new__(cls, config: Config, model: AbstractRecommender) -> Trainer:
        # RecBole selects a trainer by model name, so it also selects this class for a custom model
        # that has the name of a bundled one. Such a model gets RecBole's trainer instead.
        if isinstance(model, SpectralModel):
            return super().__new__(cls)
        return _get_builtin_trainer_class(config)(config, model)


class ClosedFormTrainer(_SpectralTrainer):
    """The trainer of a `ClosedFormModel`. Its only epoch calls the model's `fit`."""

    @override
    def _build_optimizer(self, **kwargs: object) -> None:
        return None

    @override
    def _train_epoch(self, *args: object, **kwargs: object) -> float:
        reject_closed_form_loss(type(self.model))
        self.model.fit()
        return 0.0

    @override
    def _valid_epoch(
        self, valid_data: AbstractDataLoader, show_progress: bool = False
    ) -> tuple[float, dict[str, float]]:
        # Calibrate before the only validation, so that it need not be repeated after calibration.
        calibrate_on_loader(self, valid_data)
        return super()._valid_epoch(valid_data, show_progress)

    @override
    def _generate_train_loss_output(
        self, epoch: int, start_time: float, end_time: float, losses: float
    ) -> str:
        return f"fitted {self.config['model']} [time: {end_time - start_time:.2f}s]"


class AdjNormTrainer(_SpectralTrainer):
    """The trainer of a `TrainableModel`.

    `fit` calls `fit_full_batch` under `train_mode: full_batch`. `_train_epoch` runs a mini-batch
    epoch with `EpochRunner`, or with RecBole's loop for distributed training or a `loss_func`.
    """

    epoch_runner: EpochRunner | None = None

    def __init__(self, config: Config, model: AbstractRecommender) -> None:
        super().__init__(config, model)
        # Full-batch training replaces this optimizer, but not one that a program has assigned.
        self.default_optimizer: torch.optim.Optimizer = self.optimizer

    @override
    def _build_optimizer(self, **kwargs: object) -> torch.optim.Optimizer:
        return create_optimizer(self.model, TrainingOptions.from_config(self.config))

    @override
    def _train_epoch(
        self,
        train_data: AbstractDataLoader,
        epoch_idx: int,
        loss_func: AnyCallable | None = None,
        show_progress: bool = False,
    ) -> float:
        if self.config["train_mode"] == FULL_BATCH:  # A program's own loop has replaced `fit`.
            resolve_train_mode(
                self.config.final_config_dict, [], type(self.model), "a call of _train_epoch"
            )
        if loss_func or not self.config["single_spec"]:
            return super()._train_epoch(train_data, epoch_idx, loss_func, show_progress)
        if self.epoch_runner is None or epoch_idx == self.start_epoch:
            self.epoch_runner = EpochRunner(
                self.model,
                self._compute_loss,
                self.optimizer,
                TrainingOptions.from_config(self.config),
                cuda_graphs=self.config["cuda_graphs"] is not False,
            )
        interactions = train_data
        if type(train_data) is TripleLoader and not self.model.has_override("calculate_loss"):
            interactions = train_data.iter_index_batches()
        batches = (batch.to(self.device).interaction for batch in interactions)
        return self.epoch_runner.run_epoch(epoch_idx, batches, len(train_data), show_progress)

    def _compute_loss(self, batch: TensorBatch) -> Tensor:
        losses = self.model.calculate_loss(Interaction(batch))
        return torch.stack(losses).sum() if isinstance(losses, tuple) else losses


@cache
def _add_batch_evaluation(trainer_class: type) -> type:
    return type(trainer_class.__name__, (BatchEvaluationTrainer, trainer_class), {})


def _get_builtin_trainer_class(config: Config) -> Any:
    """Return RecBole's trainer for the model's name, or else for its type."""
    trainer_class = get_trainer(config["MODEL_TYPE"], config["model"])
    if issubclass(trainer_class, _SpectralTrainer):
        # No trainer is named after the model "_", so RecBole selects one by the model type.
        return get_trainer(config["MODEL_TYPE"], "_")
    return trainer_class


def get_plugin_trainer_class(model_class: type[SpectralModel]) -> type[Trainer]:
    """Return the trainer of a subclass of `SpectralModel`."""
    return ClosedFormTrainer if issubclass(model_class, ClosedFormModel) else AdjNormTrainer


def get_trainer_class(config: Config) -> type[Trainer]:
    """Return the trainer that the plugin's commands use.

    A builtin trainer is extended with `BatchEvaluationTrainer`, unless it overrides `evaluate`.
    """
    if has_spectral_model(config):
        return get_plugin_trainer_class(config.model_class)
    trainer_class = _get_builtin_trainer_class(config)
    if trainer_class.evaluate is Trainer.evaluate:
        return _add_batch_evaluation(trainer_class)
    return trainer_class


def configure_train_mode(trainer: Trainer, resumed_mode: str | None = None) -> None:
    """Finalize `train_mode` for the trainer, and create the optimizer of full-batch training.

    The config can have changed since it was built, and does not know the trainer's class.

    Args:
        trainer: Any trainer. Nothing changes unless its model is a `TrainableModel`.
        resumed_mode: The mode of the checkpoint that the trainer resumes from.

    Raises:
        SpectralError: An explicit `train_mode` is not possible, or differs from `resumed_mode`.
    """
    if not isinstance(trainer.model, TrainableModel):
        return
    settings = trainer.config.final_config_dict
    settings.setdefault("train_mode", FULL_BATCH)  # A config of another model lacks the key.
    record_explicit_keys(settings, trainer.config.external_config_dict)
    if resumed_mode:
        if "train_mode" in settings[EXPLICIT_KEYS] and settings["train_mode"] != resumed_mode:
            raise SpectralError(
                f"the checkpoint's train_mode is {resumed_mode}, not {settings['train_mode']}"
            )
        trainer.config["train_mode"] = resumed_mode
    if isinstance(trainer.optimizer, RowwiseAdam):
        return  # The trainer has resumed or trained in full-batch mode, and continues in it.
    is_refit = trainer.model.fit_state.is_refitted  # A refit also assigns `trainer.epochs`.
    assigned_keys = ["epochs"] if trainer.epochs != settings["epochs"] and not is_refit else []
    requirement = _find_mini_batch_requirement(trainer)
    resolve_train_mode(settings, assigned_keys, type(trainer.model), requirement)
    if settings["train_mode"] == FULL_BATCH:
        trainer.optimizer = RowwiseAdam(trainer.model.parameters(), settings["weight_decay"])


def _find_mini_batch_requirement(trainer: Trainer) -> str | None:
    """Describe a part of `trainer` that full-batch training would bypass, if there is one."""
    for name in ("_train_epoch", "_build_optimizer"):
        if getattr(type(trainer), name) is not getattr(AdjNormTrainer, name):
            return f"the epoch loop of {type(trainer).__name__}"
    if trainer.optimizer is not trainer.default_optimizer:
        return f"the assigned optimizer {type(trainer.optimizer).__name__}"
    if trainer.train_data is not None and type(trainer.train_data) is not TripleLoader:
        return f"the batches of {type(trainer.train_data).__name__}"
    return None
