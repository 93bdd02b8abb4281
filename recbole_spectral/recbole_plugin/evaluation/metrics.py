"""Nov, PRU, intra-list diversity and custom metrics, as RecBole metric classes."""

from typing import override

import numpy as np
from numpy.typing import NDArray
from recbole.config import Config
from recbole.evaluator import metrics_dict, register, smaller_metrics
from recbole.evaluator.base_metric import AbstractMetric
from recbole.evaluator.collector import DataStruct
from recbole.utils import EvaluatorType

from recbole_spectral.config.class_references import (
    find_class_keys,
    format_class_reference,
    get_importable_reference,
    import_class,
    list_custom_bases,
)
from recbole_spectral.config.keys import CUSTOM_KEYS
from recbole_spectral.config.options import MetricKey
from recbole_spectral.errors import SpectralError
from recbole_spectral.evaluation.metrics import (
    compute_intra_list_diversity,
    compute_list_means,
    compute_popularity_correlations,
    compute_slot_mean,
)
from recbole_spectral.ranking.rerankers.selection import compute_item_novelty

# A key of DataStruct: the user degrees and the item degrees in the model's training data.
DEGREES_KEY = "data.degrees"
FEATURES_KEY = "data.feature_matrix"  # A key of DataStruct: the encoded item features.
# For the lowercase name of each custom metric, the reference that a config stores.
METRIC_REFERENCES: dict[str, str] = {}


def format_metric_label(key: str) -> str:
    """Return a result key with its metric's class name: "ndcg@10" becomes "NDCG@10"."""
    name = MetricKey.parse(key).name
    return metrics_dict[name].__name__ + key[len(name) :] if name in metrics_dict else key


def get_metric_sign(key: str) -> int:
    """Return 1 if a higher value of the metric is better, and otherwise -1."""
    return -1 if MetricKey.parse(key).name in smaller_metrics else 1


class ListMetric(AbstractMetric):
    """The base class of a metric that depends only on the top-K items and on degrees.

    A subclass implements `per_user`. Its result has the key `"<lowercase class name>@<K>"` for each
    K in `topk`, and its values per user are used in paired significance tests. See
    `register_metric` for an example.

    Args:
        config: Provides `topk`, `device` and `metric_decimal_place`.

    Attributes:
        smaller (bool): Set it to True if a lower value is better.
    """

    metric_type = EvaluatorType.RANKING
    metric_need = ("rec.items", DEGREES_KEY)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.topk = config["topk"]
        self.device = config["device"]

    def per_user(self, lists: NDArray, user_degrees: NDArray, item_degrees: NDArray) -> NDArray:
        """Compute the metric for each user.

        Args:
            lists: The recommended item indices, best first, of shape (user_count, K). An empty
                slot contains 0.
            user_degrees: Each user's number of distinct training items, of shape (n_users,).
            item_degrees: Each item's number of distinct training users, of shape (n_items,).

        Returns:
            Values of shape (user_count,). NaN excludes a user from the mean.
        """
        raise NotImplementedError

    def overall(self, lists: NDArray, user_degrees: NDArray, item_degrees: NDArray) -> float:
        """Compute the reported value. Override this method to use another aggregation.

        Args:
            lists: The recommended item indices, as in `per_user`.
            user_degrees: As in `per_user`.
            item_degrees: As in `per_user`.

        Returns:
            The mean of the values of `per_user` that are not NaN, or 0 if all are NaN.
        """
        values = np.asarray(self.per_user(lists, user_degrees, item_degrees), dtype=float)
        return 0.0 if np.isnan(values).all() else float(np.nanmean(values))

    @override
    def calculate_metric(self, dataobject: DataStruct) -> dict[str, float]:
        items = dataobject.get("rec.items").numpy()
        name = type(self).__name__.lower()
        values = {k: self.overall(items[:, :k], *dataobject.get(DEGREES_KEY)) for k in self.topk}
        return {f"{name}@{k}": round(value, self.decimal_place) for k, value in values.items()}


class Nov(ListMetric):
    """Novelty: the mean normalized self-information of the recommended items.

    An item of degree `d` has the novelty `-log2(max(d, 1) / U) / log2(U)`, where `U` is the number
    of users with training data. Values range from 0 to 1, and higher is more novel. The reported
    value is the mean over all non-empty slots.
    """

    @override
    def per_user(self, lists: NDArray, user_degrees: NDArray, item_degrees: NDArray) -> NDArray:
        return compute_list_means(lists, compute_item_novelty(user_degrees, item_degrees, float))

    @override
    def overall(self, lists: NDArray, user_degrees: NDArray, item_degrees: NDArray) -> float:
        return compute_slot_mean(lists, compute_item_novelty(user_degrees, item_degrees, float))


class PRU(ListMetric):
    """Popularity-rank correlation for users.

    A user's value is the negated Spearman correlation between the degrees of the recommended items
    and their positions. It ranges from -1 to 1, where 1 means that the items are ordered by
    descending popularity. Lower is better.
    """

    smaller = True

    @override
    def per_user(self, lists: NDArray, user_degrees: NDArray, item_degrees: NDArray) -> NDArray:
        return compute_popularity_correlations(lists, item_degrees, self.device)


class IntraListDiversity(ListMetric):
    """Intra-list diversity: 1 minus the mean cosine between the features of two items of a list.

    It requires item features, and ignores the items that have none. Higher is more diverse.
    """

    metric_need = (*ListMetric.metric_need, FEATURES_KEY)  # type: ignore[assignment]

    @override
    def calculate_metric(self, dataobject: DataStruct) -> dict[str, float]:
        self._features = dataobject.get(FEATURES_KEY)
        return super().calculate_metric(dataobject)

    @override
    def per_user(self, lists: NDArray, user_degrees: NDArray, item_degrees: NDArray) -> NDArray:
        return compute_intra_list_diversity(lists, self._features)


def register_metric[Metric: type[AbstractMetric]](cls: Metric) -> Metric:
    """Make a metric class available by name in the config key `metrics`.

    Args:
        cls: A subclass of `ListMetric`, or of RecBole's `AbstractMetric` with the attributes
            `metric_need` and `metric_type`.

    Returns:
        `cls`, so that the function can be used as a decorator.

    Raises:
        SpectralError: `cls` is not such a class, or another metric has its name.

    Examples:
        >>> from recbole_spectral import run
        >>> @register_metric
        ... class Rare(ListMetric):
        ...     def per_user(self, lists, user_degrees, item_degrees):
        ...         return (item_degrees[lists] < 10).mean(1)
        >>> run("MostPop", "ml-100k", metrics=["Rare"]).test_result
        {'rare@10': 0.0}
    """
    if not (isinstance(cls, type) and issubclass(cls, AbstractMetric)):
        raise SpectralError(
            f"a metric must be a subclass of ListMetric or of RecBole's AbstractMetric, got {cls!r}"
        )
    if not (hasattr(cls, "metric_need") and hasattr(cls, "metric_type")):
        raise SpectralError(f"{cls.__name__} must define metric_need and metric_type")
    name = cls.__name__.lower()
    if format_class_reference(metrics_dict.get(name, cls)) != format_class_reference(cls):
        raise SpectralError(f"a metric named {cls.__name__} already exists: rename your class")
    metrics_dict[name] = cls
    register.metric_information[name] = cls.metric_need
    register.metric_types[name] = cls.metric_type
    if name in smaller_metrics:  # An earlier class of this name may have added it.
        smaller_metrics.remove(name)
    if cls.smaller:
        smaller_metrics.append(name)
    if list_custom_bases(cls):
        METRIC_REFERENCES[name] = get_importable_reference(cls, cls.__name__)
        CUSTOM_KEYS.setdefault(cls.__name__, set()).update(find_class_keys(cls))
    return cls


def resolve_metric(metric: str | type, may_import: bool) -> str:
    """Return the name of a metric, and register it if it is a class or a `module:Class` reference.

    Raises:
        SpectralError: The reference is not registered, and `may_import` is False.
    """
    if isinstance(metric, str) and metric in METRIC_REFERENCES.values():
        return metric.rpartition(":")[2]
    if isinstance(metric, str) and ":" in metric:
        if not may_import:
            raise SpectralError(
                f"the checkpoint has the custom metric {metric}, which is not imported "
                "automatically: pass it, or other metrics, with --metrics"
            )
        metric = import_class(metric)
    return register_metric(metric).__name__ if isinstance(metric, type) else metric


register_metric(Nov)
register_metric(PRU)
register_metric(IntraListDiversity)
