"""Vectorized NDCG, MAP and MRR. RecBole computes the same values in a loop over the users."""

from numpy.typing import NDArray
from recbole.evaluator.metrics import MAP, MRR, NDCG

from recbole_spectral.evaluation.metrics import ACCURACY_METRICS
from recbole_spectral.recbole_plugin.patching import AnyCallable, patch


@patch(NDCG, "metric_info")
def _compute_ndcg(_original: AnyCallable, _: NDCG, pos_index: NDArray, pos_len: NDArray) -> NDArray:
    return ACCURACY_METRICS["ndcg"](pos_index, pos_len)


@patch(MAP, "metric_info")
def _compute_map(_original: AnyCallable, _: MAP, pos_index: NDArray, pos_len: NDArray) -> NDArray:
    return ACCURACY_METRICS["map"](pos_index, pos_len)


@patch(MRR, "metric_info")
def _compute_mrr(_original: AnyCallable, _: MRR, pos_index: NDArray) -> NDArray:
    return ACCURACY_METRICS["mrr"](pos_index, None)
