"""Fit, validate and test one model, for `run`, `compare`, `sweep` and `tune`."""

import logging
import math
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from recbole.config import Config
from recbole.trainer import Trainer
from recbole.utils import EvaluatorType, ModelType

from recbole_spectral.config.novelty_options import NoveltyOptions, get_accuracy_metric
from recbole_spectral.config.options import get_report_k
from recbole_spectral.config.values import is_full_ranking
from recbole_spectral.errors import SpectralError
from recbole_spectral.evaluation.results import EvaluationResult, Metrics
from recbole_spectral.experiments.results import RunResult
from recbole_spectral.models.base import ClosedFormModel, SpectralModel, TrainableModel
from recbole_spectral.models.fit_state import NoveltySetting
from recbole_spectral.recbole_plugin.data.loaders import compute_protocol_counts
from recbole_spectral.recbole_plugin.data.preparation import Loaders
from recbole_spectral.recbole_plugin.evaluation import collection
from recbole_spectral.recbole_plugin.evaluation.breakdowns import compute_segments
from recbole_spectral.recbole_plugin.evaluation.trainer import (
    BatchEvaluationTrainer,
    evaluate_split,
)
from recbole_spectral.recbole_plugin.training.model_building import (
    create_model,
    prepare_evaluation,
    validate_topk,
)
from recbole_spectral.recbole_plugin.training.trainers import get_trainer_class

logger = logging.getLogger(__name__)
type Curve = list[tuple[int, float]]  # The (epoch, score) of each validation.


class PhaseTimer(dict[str, float]):
    """Elapsed seconds by phase. The time of a nested phase is not counted in the outer one."""

    @contextmanager
    def measure_phase(self, name: str) -> Iterator[None]:
        """Add the duration of the context to the phase `name`."""
        start = time.perf_counter()
        previous_total = sum(self.values())
        self.setdefault(name, 0.0)
        try:
            yield
        finally:
            self[name] += time.perf_counter() - start - (sum(self.values()) - previous_total)


class _PrunedError(Exception):
    """Raised from the validation callback to exit RecBole's training loop for a pruned trial."""


@dataclass
class Pipeline:
    """One fit, which is evaluated in one or several variants.

    A variant is a value of `beta_tilde` or a novelty weight. These change the ranking but not the
    fit. If both `beta_tildes` and `novelty_weights` are empty, the only variant is `config`.

    Attributes:
        config: The config of the fit. The pipeline disables the steps that `splits` do not need.
        loaders: The data loader of each split.
        timer: Receives the duration of each phase.
        splits: The splits to evaluate.
        keep_checkpoint: If False, a checkpoint is only written to restore the best epoch.
        beta_tildes: Each value is a variant. They share one pass over the scores.
        novelty_weights: Each value is a variant, which is evaluated on the test split only.
        should_prune: Called after each validation. True stops the training.
        verbose: Whether to log and to display progress.
        trainer: The trainer of the model. `run` sets it and the attributes below.
        curve: The validation scores.
        is_pruned: Whether `should_prune` stopped the training.
        test_results: The test result of each variant, if the test split is evaluated.
    """

    config: Config
    loaders: Loaders
    timer: PhaseTimer
    splits: Container[str] = ("valid", "test")
    keep_checkpoint: bool = True
    beta_tildes: Sequence[float] = ()
    novelty_weights: Sequence[float] = ()
    should_prune: Callable[[Curve], bool] = lambda curve: False
    verbose: bool = True
    trainer: Any = field(init=False)
    curve: Curve = field(init=False, default_factory=list)
    is_pruned: bool = field(init=False, default=False)
    test_results: list[EvaluationResult] = field(init=False, default_factory=list)

    def run(self, resume: Path | None = None) -> list[RunResult]:
        """Return the result of each variant. `resume` is a checkpoint to continue from."""
        self._disable_unused_steps()
        self._build_trainer()
        if resume:
            self.trainer.resume_checkpoint(resume)
        save_checkpoint = self._needs_checkpoint()
        valid_metrics = self._fit_model(save_checkpoint)
        if "test" not in self.splits:
            results = [self._create_result(valid, EvaluationResult()) for valid in valid_metrics]
        elif self.novelty_weights:
            results = self._evaluate_novelty_weights(save_checkpoint)
        else:
            test_results = self._evaluate_test_split(save_checkpoint)
            results = list(map(self._create_result, valid_metrics, test_results))
        self.trainer.tensorboard.close()
        return results

    @property
    def has_details(self) -> bool:
        """Whether `test_results` have the items and degrees for per-user and group metrics."""
        return (
            isinstance(self.trainer, BatchEvaluationTrainer)
            and self.config["eval_type"] == EvaluatorType.RANKING
            and max(self.config["topk"]) < self.loaders.test.dataset.item_num
        )

    @property
    def _is_closed_form(self) -> bool:
        return issubclass(self.config.model_class, ClosedFormModel)

    @property
    def _show_progress(self) -> bool:
        return self.config["show_progress"] and self.verbose

    def _disable_unused_steps(self) -> None:
        """Disable validation and the refit in `config` where no requested result depends on them.

        A closed-form model skips validation unless that split is requested, its refit warm-starts
        from the first fit, or the evaluation uses sampled items. A refit serves only the test.
        """
        config = self.config
        if self._is_closed_form and "valid" not in self.splits:
            needs_first_fit = config.model_class.reuses_search and config["refit"]
            if not needs_first_fit and is_full_ranking(config.final_config_dict):
                config["eval_step"] = 0  # There is no epoch for validation to select.
        config["refit"] = config["refit"] and "test" in self.splits

    def _build_trainer(self) -> None:
        config = self.config
        with self.timer.measure_phase("build"):
            self.trainer = get_trainer_class(config)(
                config, create_model(config, self.loaders.splits)
            )
        if config["refit"] and not isinstance(self.trainer, Trainer):
            raise SpectralError(
                f"refit must be False for {config['model']}, whose trainer cannot refit"
            )
        validate_topk(self.trainer, self.loaders.test)
        if self.verbose:
            _log_run(config, self.loaders)
        self.trainer.beta_tildes = self.beta_tildes
        self.trainer._valid_epoch = self.timer.measure_phase("valid")(self.trainer._valid_epoch)

    def _needs_checkpoint(self) -> bool:
        """Return whether the checkpoint is kept, or a test or calibration needs the best epoch."""
        uses_best_epoch = (
            "test" in self.splits
            or self.trainer.model.fit_state.needs_debias_strength
            or bool(NoveltyOptions.from_config(self.config).get_explicit_values())
        )
        has_epochs = self.config["MODEL_TYPE"] != ModelType.TRADITIONAL
        selects_epoch = has_epochs and self.config["eval_step"] > 0
        return self.keep_checkpoint or (uses_best_epoch and selects_epoch)

    def _fit_model(self, save_checkpoint: bool) -> list[Metrics | None]:
        """Train, and return the validation metrics of each variant."""
        trainer = self.trainer

        def record_score(epoch: int, score: float) -> None:
            self.curve.append((epoch, float(score)))
            self.is_pruned = self.should_prune(self.curve)
            if self.is_pruned:
                raise _PrunedError

        callback = {"callback_fn": record_score} if isinstance(trainer, Trainer) else {}
        train, valid, _ = self.loaders
        with self.timer.measure_phase("fit"), suppress(_PrunedError):
            trainer.fit(
                train, valid, self.verbose, save_checkpoint, self._show_progress, **callback
            )
        if self.beta_tildes and trainer.results:
            return [result.metrics for result in trainer.results]
        return [trainer.best_valid_result] * max(1, len(self.beta_tildes))

    def _evaluate_test_split(self, load_best_model: bool) -> list[EvaluationResult]:
        if self.has_details:
            collection.enable_details(self.trainer.eval_collector)
        with self.timer.measure_phase("test"):
            result = evaluate_split(
                self.trainer, self.loaders.test, load_best_model, self._show_progress
            )
        results = self.trainer.results if self.beta_tildes and result.metrics else [result]
        self.test_results += results
        return results

    def _evaluate_novelty_weights(self, load_best_model: bool) -> list[RunResult]:
        if load_best_model:
            with self.timer.measure_phase("test"):
                prepare_evaluation(
                    self.trainer, self.loaders.test, load_best_model=True, model_file=None
                )
        results = []
        for weight in self.novelty_weights:
            self.trainer.model.fit_state.novelty = NoveltySetting(weight) if weight else None
            (test,) = self._evaluate_test_split(load_best_model=False)
            results.append(self._create_result(None, test))
        return results

    def _create_result(self, valid: Metrics | None, test: EvaluationResult) -> RunResult:
        return create_run_result(
            self.trainer,
            self.loaders,
            self.timer,
            valid,
            test,
            best_epoch=getattr(self.trainer, "best_epoch", None),  # XGBoost and LightGBM lack it.
            checkpoint=(
                str(Path(self.trainer.saved_model_file).absolute()) if self.keep_checkpoint else ""
            ),
        )


def create_run_result(
    trainer: Any,
    loaders: Loaders,
    timer: PhaseTimer,
    valid_metrics: Metrics | None,
    test: EvaluationResult,
    best_epoch: int | None,
    checkpoint: str,
) -> RunResult:
    """Describe the current state of the trainer's model, with its validation and test results."""
    model = trainer.model
    state = model.fit_state
    valid_metrics = _validate_metrics(valid_metrics)
    test_metrics = _validate_metrics(test.metrics)
    novelty = state.novelty
    if novelty and test.baseline_items:
        metric = get_accuracy_metric(trainer.config)
        k = get_report_k(trainer.config)
        cost = test.compute_reranking_cost(metric, k)
        novelty = replace(novelty, metric=f"{metric}@{k}", test_cost=cost)
    chosen = dict(model.selected_options) if isinstance(model, SpectralModel) else {}
    if state.calibrates_debias:
        chosen["debias_strength"] = state.debias_strength
    return RunResult(
        model=trainer.config["model"],
        dataset=trainer.config["dataset"],
        best_valid_result=valid_metrics,
        test_result=test_metrics,
        best_valid_score=valid_metrics.get(trainer.valid_metric) if valid_metrics else None,
        best_epoch=best_epoch,
        refitted=state.is_refitted,
        checkpoint=checkpoint,
        seconds=dict(timer),
        protocol={
            "valid": compute_protocol_counts(loaders.valid, refitted=False)
            if valid_metrics
            else None,
            "test": compute_protocol_counts(loaders.test, state.is_refitted)
            if test_metrics
            else None,
        },
        segments=compute_segments(test, loaders.test, get_report_k(trainer.config))
        if test.items_by_k
        else {},
        chosen=chosen,
        gains=model.gains if isinstance(model, SpectralModel) else {},
        scoring=model.scoring_method if isinstance(model, SpectralModel) else None,
        train_mode=trainer.config["train_mode"] if isinstance(model, TrainableModel) else None,
        novelty=novelty.to_dict() if novelty else None,
    )


def _validate_metrics(metrics: Mapping[str, Any] | None) -> Metrics | None:
    """Convert the values to float, and raise SpectralError for NaN."""
    if not metrics:
        return None
    undefined_keys = [key for key, value in metrics.items() if math.isnan(value)]
    if undefined_keys:
        raise SpectralError(f"these metrics are NaN on this data: {', '.join(undefined_keys)}")
    return {key: float(value) for key, value in metrics.items()}


def _log_run(config: Config, loaders: Loaders) -> None:
    sizes = ", ".join(
        f"{len(loader.dataset):,} {name}" for name, loader in loaders._asdict().items()
    )
    logger.info(
        "%s on %s (%s rows), on %s", config["model"], config["dataset"], sizes, config["device"]
    )
    if not (loaders.valid or loaders.test):
        logger.warning("the validation and test splits are empty, so no metric is computed")
