"""The adapter between `EvaluationResult` and RecBole's metric classes."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from recbole.evaluator import Evaluator
from recbole.evaluator.collector import DataStruct
from torch import Tensor
from torch.nn.functional import pad

from recbole_spectral.evaluation.results import EvaluationResult, LabeledItems
from recbole_spectral.recbole_plugin.patching import AnyCallable, patch, replace_attribute

# A key of DataStruct. Its value is a list with one entry per batch of users, and each entry has one
# LabeledItems per request of `collection.create_requests`.
LABELED_BATCHES_KEY = "rec.labeled_batches"

replace_attribute(Evaluator, "last_result", EvaluationResult())


def encode_items(labeled: LabeledItems, width: int) -> dict[str, Tensor]:
    """Return the tensors that RecBole's top-K metrics read, padded to `width` items per user.

    "rec.items" contains the item indices. "rec.topk" contains 1 for each relevant item and 0 for
    the others, followed by a column with the user's number of relevant items.
    """
    padding = 0, width - labeled.items.shape[1]
    counts = torch.from_numpy(labeled.relevant_counts)[:, None]
    return {
        "rec.items": pad(labeled.items.long(), padding),
        "rec.topk": torch.cat([pad(labeled.hits.long(), padding), counts], 1),
    }


def apply_metrics(
    result: EvaluationResult, compute: Callable[[DataStruct], Mapping[str, Any]]
) -> OrderedDict[str, Any]:
    """Return the values of `compute` for the recommendations in `result`.

    Reranking produces different items for each K. In that case `compute` is called once per K, and
    each key "metric@K" is taken from the call for its K. A key without a K is taken from the call
    for the largest K.
    """

    def compute_with_overrides(overrides: Mapping[str, Tensor]) -> Mapping[str, Any]:
        data = DataStruct()
        data._data_dict = {**result.resources, **overrides}
        return compute(data)

    values = OrderedDict(compute_with_overrides({}))
    if result.baseline_items is not None:
        *smaller_k_values, max_k = sorted(result.items_by_k)
        for k in smaller_k_values:
            values_at_k = compute_with_overrides(encode_items(result.items_by_k[k], max_k))
            values |= {key: value for key, value in values_at_k.items() if key.endswith(f"@{k}")}
    return values


@patch(Evaluator, "evaluate")
def _evaluate_and_store_result(
    original: AnyCallable, evaluator: Evaluator, dataobject: DataStruct
) -> OrderedDict[str, float]:
    """Compute the metrics, and store them with their items as `evaluator.last_result`.

    RecBole takes the items for each K as a prefix of one ranking, which reranking invalidates.
    """
    if LABELED_BATCHES_KEY not in dataobject:
        return original(evaluator, dataobject)
    batches_by_request = zip(*dataobject.get(LABELED_BATCHES_KEY), strict=True)
    baseline, *reranked = map(LabeledItems.concatenate, batches_by_request)
    k_values = sorted(set(evaluator.config["topk"]))
    result = EvaluationResult(
        items_by_k=dict(zip(k_values, reranked or map(baseline.truncate, k_values), strict=True)),
        baseline_items=baseline if reranked else None,
        resources=dataobject._data_dict,
    )
    metrics = apply_metrics(result, lambda data: original(evaluator, data))
    evaluator.last_result = dataclasses.replace(result, metrics=metrics)
    return metrics
