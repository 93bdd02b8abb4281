"""Full-ranking evaluation in batches whose size is independent of `eval_batch_size`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import override

import torch
from recbole.config import Config
from recbole.data.dataloader import AbstractDataLoader, FullSortEvalDataLoader
from recbole.model.abstract_recommender import AbstractRecommender
from recbole.trainer import Trainer
from torch import Tensor

from recbole_spectral.config.values import PathLike
from recbole_spectral.data.csr import gather_row_entries
from recbole_spectral.evaluation.results import EvaluationResult, LabeledItems
from recbole_spectral.ranking.request import TopKRequest
from recbole_spectral.ranking.scorer import UserRows
from recbole_spectral.recbole_plugin.evaluation import collection
from recbole_spectral.recbole_plugin.evaluation.recommender import (
    LoaderRecommender,
    supports_batch_ranking,
)
from recbole_spectral.recbole_plugin.training.model_building import prepare_evaluation
from recbole_spectral.runtime.devices import CPU
from recbole_spectral.runtime.memory import configure_allocator, require_memory

# The peak memory per recommended item of each user, including the float64 arrays of the metrics.
_BYTES_PER_SLOT = 80


class BatchEvaluationTrainer(Trainer):
    """A trainer that evaluates with `BatchRecommender`. Other protocols use RecBole's loop.

    Attributes:
        beta_tildes: Popularity exponents. If set, `evaluate` computes a result for each of them,
            from one pass over the scores.
        results: The last evaluation's result for each of `beta_tildes`.
        run_sharded: If set, `recommend_items` passes the recommender to this function, which
            distributes the users among other processes and returns their items.
    """

    beta_tildes: Sequence[float] = ()
    results: Sequence[EvaluationResult] = ()
    run_sharded: Callable[[LoaderRecommender], list[Tensor]] | None = None

    def __init__(self, config: Config, model: AbstractRecommender) -> None:
        super().__init__(config, model)
        configure_allocator()
        k = min(max(config["topk"]), getattr(model, "n_items", 0))
        slot_count = getattr(model, "n_users", 0) * k
        require_memory(_BYTES_PER_SLOT * slot_count, CPU, "the evaluation", "lower topk")

    @torch.no_grad()
    @override
    def evaluate(
        self,
        eval_data: AbstractDataLoader,
        load_best_model: bool = True,
        model_file: PathLike | None = None,
        show_progress: bool = False,
    ) -> dict[str, float] | None:
        """Return the same metrics as `Trainer.evaluate`, for the first of `beta_tildes` if set."""
        if not supports_batch_ranking(eval_data):
            return super().evaluate(eval_data, load_best_model, model_file, show_progress)
        prepare_evaluation(self, eval_data, load_best_model, model_file)
        if not self.beta_tildes:
            return self.compute_metrics(eval_data, self.recommend_items(eval_data, show_progress))
        k = max(self.eval_collector.topk)
        requests = [
            TopKRequest(k, self.model.compute_popularity_scale(value)) for value in self.beta_tildes
        ]
        self.results = []
        for items in self.recommend_items(eval_data, show_progress, requests):
            self.compute_metrics(eval_data, [items])
            self.results.append(self.evaluator.last_result)
        return self.results[0].metrics

    @torch.no_grad()
    def recommend_items(
        self,
        eval_data: FullSortEvalDataLoader,
        show_progress: bool,
        requests: Sequence[TopKRequest] = (),
    ) -> list[Tensor]:
        """Return the recommended item indices of the loader's users, with one tensor per request.

        `requests` defaults to the requests of the trainer's collector.
        """
        collector = self.eval_collector
        recommender = LoaderRecommender.from_trainer(
            self, eval_data, requests or collector.requests
        )
        if self.run_sharded:
            return self.run_sharded(recommender)

        def collect_scores(rows: UserRows, scores: Tensor) -> None:
            users = eval_data.uid_list[rows]
            if collector.fallback:
                collector.fallback.overwrite_scores(scores, users)
            relevant_pairs = gather_row_entries(eval_data.uid2positive_item.matrix, users.numpy())
            collection.collect_scores(
                collector, scores, eval_data.user_df[rows], *map(torch.from_numpy, relevant_pairs)
            )

        on_scores = collect_scores if collection.needs_scores(collector) else None
        return recommender(slice(None), show_progress, on_scores)

    def compute_metrics(
        self, eval_data: FullSortEvalDataLoader, items_by_request: Sequence[Tensor]
    ) -> dict[str, float]:
        """Label the output of `recommend_items`, and evaluate it with RecBole's metric classes."""
        relevant = eval_data.uid2positive_item.matrix
        users = eval_data.uid_list.numpy()
        labeled = [LabeledItems.from_matrix(items, relevant, users) for items in items_by_request]
        collection.collect_items(self.eval_collector, labeled)
        self.eval_collector.model_collect(self.model)
        metrics = self.evaluator.evaluate(self.eval_collector.get_data_struct())
        self.wandblogger.log_eval_metrics(metrics, head="eval")
        return metrics


def evaluate_split(
    trainer: Trainer, loader: AbstractDataLoader, load_best_model: bool, show_progress: bool
) -> EvaluationResult:
    """Evaluate with any trainer. The result of an empty split has no metrics."""
    metrics = trainer.evaluate(loader, load_best_model, show_progress=show_progress)
    if metrics is None:
        return EvaluationResult()
    # Use the returned metrics instead of the evaluator's. They differ in distributed evaluation,
    # where the trainer combines the metrics of all processes.
    return dataclasses.replace(trainer.evaluator.last_result, metrics=metrics)
