"""The base classes of the models: training history, checkpoint state, caching and scorers."""

import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from itertools import compress
from typing import Any, ClassVar, Self, override

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from recbole_spectral.config.options import Options
from recbole_spectral.data.csr import compute_degree_power, compute_degrees, to_binary_matrix
from recbole_spectral.data.holdouts import HoldoutStrategy
from recbole_spectral.data.ids import IdMap, format_id_sample
from recbole_spectral.data.interactions import Interactions
from recbole_spectral.data.item_features import ItemFeatures
from recbole_spectral.errors import SpectralError
from recbole_spectral.math.content import find_cold_items
from recbole_spectral.math.dense import DotProducts
from recbole_spectral.math.propagation import NodeRows
from recbole_spectral.math.sparse import SparseMatrix
from recbole_spectral.models.fit_state import FitState, StrengthSearch
from recbole_spectral.models.objective import Embeddings, TrainingBatch
from recbole_spectral.models.overrides import get_custom_methods, reject_overrides
from recbole_spectral.models.serialization import (
    deserialize_interactions,
    deserialize_matrix,
    serialize_interactions,
    serialize_matrix,
)
from recbole_spectral.ranking.scorer import FunctionScorer, Scorer, compute_batch_size
from recbole_spectral.runtime.memory import release_freed_memory

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Explanation:
    """The additive decomposition of one user's score for one item.

    Attributes:
        contributions: What each distinct item of the history adds, by ascending item index.
        adjustments: What each later scoring step adds, by the name of the step.
    """

    contributions: Tensor
    adjustments: dict[str, float] = field(default_factory=dict)


class SpectralModel(torch.nn.Module):
    """The base class of the bundled models.

    By default, the scores are the dot products of the factors from `compute_factors`:

        scores = U V^T        U: (n_users, dimension), V: (n_items, dimension)

    Args:
        interactions: The training rows.
        options: The validated config keys, as an instance of `options_class`.
        device: The device of the fit. The model is constructed on the CPU, and the caller moves it.
        seed: The seed of the fit. The constructor draws no random numbers.

    Attributes:
        options_class: The pydantic class of the model's config keys.
        checkpoint_attributes: By key of a checkpoint's `other_parameter`, the dotted path of the
            attribute that it stores. A key without an entry stores the attribute of that name.
        other_parameter_name: The keys that a checkpoint stores in addition to `state_dict`.
        history: R, a boolean CSR matrix of shape (n_users, n_items).
        feature_matrix: F, the encoded item features with a row per item, or None. It is set after
            construction, and only if the class has `scores_from_features = True`.
        n_users: The number of users, including the padding index 0.
        n_items: The number of items, including the padding index 0.
    """

    options_class: ClassVar[type[Options]] = Options
    checkpoint_attributes: ClassVar[dict[str, str]] = {"stored_history": "stored_history"}
    scores_from_features: ClassVar[bool] = False  # Whether it reads `feature_matrix`.
    has_spectrum: ClassVar[bool] = False  # Whether it has an SVD, with `rank` and `beta_tilde`.
    has_response_curves: ClassVar[bool] = False  # Whether it can fit a spectral response.
    uses_weights: ClassVar[bool] = False  # Whether it reads `Interactions.weights`.
    # Whether a refit keeps the parameters that the first fit searched, by a warm start from it.
    reuses_search: ClassVar[bool] = False
    has_vectors = True  # Whether the scores are the dot products of `get_factors`.
    strength_search: StrengthSearch  # Set if `fit_state.calibrates_debias` can be true.
    # How a fit holds out rows. The caller replaces it, so that holdouts resemble its test split.
    holdout_strategy = HoldoutStrategy()
    feature_matrix: sp.csr_array | None = None
    # The arguments of `warm_start_from`, which are set only inside that context.
    previous_model: Any = None
    previous_user_rows: NDArray[np.integer]

    def __init__(
        self, interactions: Interactions, options: Options, device: torch.device, seed: int
    ) -> None:
        torch.nn.Module.__init__(self)  # super() may be RecBole's class, which needs a config.
        if not hasattr(self, "unwrapped_class"):  # RecBole's interface is not mixed in.
            reject_overrides(
                type(self),
                ("predict", "full_sort_predict"),
                "which only RecBole's evaluation calls: override compute_factors",
            )
        self.options: Any = options
        self.n_users, self.n_items = interactions.shape
        self.interactions = interactions
        self.history = to_binary_matrix(interactions)
        self.device = device
        self.seed = seed
        self.other_parameter_name = ["stored_history"]
        if self.scores_from_features:
            self.other_parameter_name.append("stored_features")
        self.fit_state = FitState()
        self._cache: dict[str, tuple[object, Any]] = {}
        self.build()

    def build(self) -> None:
        """Validate the options against the data, and create the parameters and buffers.

        The constructor calls this hook, for a fit as well as for loading a checkpoint. An override
        must call `super().build()`.
        """

    def initialize_weights(self, generator: torch.Generator | None = None) -> None:
        """Draw the initial weights.

        Args:
            generator: The source of randomness. The default is torch's global generator.
        """

    def has_override(self, *names: str) -> bool:
        """Return whether a user-defined subclass defines one of these methods.

        Args:
            *names: Method names. A definition in a bundled class does not count.
        """
        return not set(names).isdisjoint(get_custom_methods(type(self)))

    def validate_exponents(self, user_exponent: float, item_exponent: float) -> None:
        """Raise SpectralError before the fit if a power of a degree is beyond float32 range.

        Args:
            user_exponent: The largest exponent that the fit applies to user degrees.
            item_exponent: The same for item degrees.
        """
        for degrees, exponent in zip(
            compute_degrees(self.history), (user_exponent, item_exponent), strict=True
        ):
            compute_degree_power(degrees.max(keepdims=True), exponent)

    @contextmanager
    def warm_start_from(
        self, previous: "SpectralModel", user_rows: NDArray[np.integer] | None = None
    ) -> Iterator[None]:
        """Warm-start a fit inside this context from `previous`.

        Args:
            previous: A fitted model whose item rows are the first item rows of this model.
            user_rows: For each of this model's first user rows, padding included, its row in
                `previous`. Later rows are new users. The default is all rows of `previous`.
        """
        vars(self)["previous_model"] = previous  # An assignment would register a submodule.
        self.previous_user_rows = np.arange(previous.n_users) if user_rows is None else user_rows
        try:
            yield
        finally:
            del vars(self)["previous_model"], self.previous_user_rows

    # Properties of the fit

    @property
    def is_in_custom_training_step(self) -> bool:
        """Whether a subclass's training code is calling methods that otherwise only score."""
        return False

    @property
    def uses_timestamps(self) -> bool:
        """Whether the fitted scores depend on the age of rows relative to the newest data."""
        return False

    @property
    def tunable_beta_tilde(self) -> float | None:
        """The `beta_tilde` that calibration can vary, or None if it is absent or set explicitly."""
        return None

    @property
    def selected_options(self) -> dict[str, float]:
        """The values that the fit has selected for keys, such as `rank="auto"`."""
        return {}

    @property
    def is_deterministic(self) -> bool:
        """Whether the seed has no effect on the scores, apart from the solver's tolerance."""
        return False

    @property
    def gains(self) -> dict[str, dict[str, Any]]:
        """The optional components that the fit evaluated, by name.

        Each has its relative improvement, `"gain"`, and whether it was selected, `"admitted"`.
        """
        return {}

    @property
    def scoring_method(self) -> str | None:
        """The scoring method that the fit selected, if the model has several."""
        return None

    def compute_response_curves(self) -> dict[str, list[float]]:
        """Return the curves of the fitted spectral response, if there is one."""
        return {}

    # Checkpoint state

    @property
    def stored_history(self) -> dict[str, Tensor]:
        """The training rows as tensors. Checkpoints store them, as the weights depend on R."""
        return serialize_interactions(self.interactions)

    @stored_history.setter
    def stored_history(self, stored: dict[str, Tensor]) -> None:
        current = self.stored_history
        if current.keys() != stored.keys() or not all(
            tensor.equal(stored[name].cpu()) for name, tensor in current.items()
        ):
            self.replace_history(deserialize_interactions(stored, self.n_items))

    @property
    def stored_features(self) -> dict[str, Any] | None:
        """`feature_matrix` in the layout of a checkpoint."""
        return None if self.feature_matrix is None else serialize_matrix(self.feature_matrix)

    @stored_features.setter
    def stored_features(self, stored: dict[str, Any] | None) -> None:
        current = self.feature_matrix
        self.feature_matrix = deserialize_matrix(stored) if stored else None
        if current is not None and not _are_matrices_close(current, self.feature_matrix):
            logger.warning(
                "the checkpoint was fitted with other item_features or feature_types, "
                "and its scores do not use the current ones"
            )
        self._cache.clear()

    def set_item_features(self, features: ItemFeatures | None, items: IdMap) -> None:
        """Set `feature_matrix` before the fit, or log that the model does not score from features.

        Args:
            features: None if the data has no features.
            items: The raw ID of each item index.
        """
        if features and self.scores_from_features:
            self.feature_matrix = features.encode_items(items)
            is_unscored = (
                np.diff(self.feature_matrix.indptr) + compute_degrees(self.history)[1] == 0
            )
            unscored_ids = [
                raw_id
                for raw_id in compress(items.raw_ids, is_unscored[1:])
                if raw_id in features.items
            ]
            if unscored_ids:
                logger.warning(
                    "%d items have no interaction, and share no feature value with another item, "
                    "so their scores are 0: %s",
                    len(unscored_ids),
                    format_id_sample(unscored_ids),
                )
        elif features:
            logger.warning(
                "%s does not score from item_features, and only stores them as metadata",
                type(self).__name__,
            )

    def list_cold_items(self) -> NDArray[np.int64]:
        """Return the indices of the items that the model scores from their features alone."""
        if self.feature_matrix is None:
            return np.arange(0)
        return find_cold_items(self.feature_matrix, self.history)

    def replace_history(self, interactions: Interactions) -> None:
        """Replace the training rows without fitting, and clear the values derived from them.

        Args:
            interactions: Rows with the model's numbers of users and items.
        """
        self.interactions = interactions
        self.history = to_binary_matrix(interactions)
        self._cache.clear()

    def other_parameter(self) -> dict[str, Any]:
        """Return what a checkpoint stores in addition to `state_dict`."""
        return {key: getattr(*self._resolve_key(key)) for key in self.other_parameter_name}

    def load_other_parameter(self, stored: dict[str, Any] | None) -> None:
        """Restore the result of `other_parameter`.

        Args:
            stored: By key, the value to assign. See `checkpoint_attributes`.
        """
        if self.scores_from_features:  # A model of format 1 or 2 was fitted without features.
            stored = {"stored_features": None} | (stored or {})
        for key, value in (stored or {}).items():
            setattr(*self._resolve_key(key), value)

    def _resolve_key(self, key: str) -> tuple[object, str]:
        """Return the object and the name of the attribute that is stored as `key`."""
        *path, name = self.checkpoint_attributes.get(key, key).split(".")
        return reduce(getattr, path, self), name

    @override
    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_cache": {}}

    # Caching

    def get_or_compute[T](self, name: str, compute: Callable[[], T], state: object = None) -> T:
        """Return a cached value, and recompute it if the options, device or dtype have changed.

        Args:
            name: The cache key.
            compute: Computes the value. It runs without gradients.
            state: Any further inputs of `compute`. A change invalidates the value.
        """
        weight = next(self.parameters())
        key = (state, self.options, self.fit_state.debias_strength, weight.device, weight.dtype)
        entry = self._cache.get(name)  # Read only once, as another thread may replace it.
        if entry is None or entry[0] != key:
            entry = None  # Free the stale value before its replacement is allocated.
            self._cache.pop(name, None)
            with torch.no_grad():
                self._cache[name] = entry = (key, compute())
        return entry[1]

    def _get_tensor_versions(self) -> list[tuple[int, int]]:
        """Return a cache state that changes when a parameter or buffer is modified or replaced."""
        return [
            (tensor.data_ptr(), tensor._version) for tensor in (*self.parameters(), *self.buffers())
        ]

    def clear_factor_cache(self) -> None:
        """Clear the values derived from the weights.

        The cache detects most changes through the tensors' version counters. Call this method
        after a change that does not increment them, such as the replay of a CUDA graph.
        """
        for name in ("factors", "similarity_vectors", "item_layers"):
            self._cache.pop(name, None)

    @override
    def train(self, mode: bool = True) -> Self:
        if mode != self.training:
            self.clear_factor_cache()
        return super().train(mode)

    def to_sparse_matrix(self, matrix: sp.csr_array) -> SparseMatrix:
        """Convert `matrix` to the device and dtype of the model.

        Args:
            matrix: A matrix on the host. On a CPU, the result may share its memory.
        """
        weight = next(self.parameters())
        return SparseMatrix(matrix, weight.device, weight.dtype)

    # Factors

    def compute_factors(self) -> tuple[Tensor, Tensor]:
        """Compute the user and item factors, whose dot products are the scores.

        The result is cached until a parameter or a buffer changes.

        Returns:
            Tensors of shapes (n_users, dimension) and (n_items, dimension).
        """
        raise NotImplementedError

    def get_factors(self) -> tuple[Tensor, Tensor]:
        """Return the cached result of `compute_factors`."""
        user_factors, products = self._get_packed_factors()
        return user_factors, products.matrix

    def _get_packed_factors(self) -> tuple[Tensor, DotProducts]:
        def compute() -> tuple[Tensor, DotProducts]:
            user_factors, item_factors = self.compute_factors()
            return user_factors, self._pack_item_vectors(item_factors)

        return self.get_or_compute("factors", compute, self._get_tensor_versions())

    def _pack_item_vectors(self, vectors: Tensor) -> DotProducts:
        return DotProducts(vectors, compute_batch_size(self.n_items, vectors.device))

    def compute_embeddings(self) -> tuple[Tensor, Tensor] | None:
        """Return the final user and item embeddings, if the model has any."""
        return self.get_factors() if self.has_vectors else None

    def compute_similarity_vectors(self) -> Tensor:
        """Return the (n_items, dimension) vectors whose cosines are the item similarities."""
        return self.get_factors()[1]

    def embed_histories(self, histories: sp.csr_array) -> Tensor:
        """Compute user factors from histories, which need not have been part of the fit.

        Args:
            histories: A binary matrix of shape (history_count, n_items).

        Returns:
            Factors of shape (history_count, dimension).
        """
        raise NotImplementedError

    @torch.no_grad()
    def fold_in(self, histories: sp.csr_array) -> Tensor:
        """Compute the factors of users who were not in the fit.

        A subclass that overrides `compute_factors` or `forward` may transform the user factors.
        Unless it also overrides `embed_histories`, the override runs on the new users' factors.

        Args:
            histories: A binary matrix of shape (history_count, n_items).

        Raises:
            SpectralError: The override returns the factors of the fitted users.
        """
        transforms_factors = self.has_override("compute_factors", "forward")
        if not transforms_factors or self.has_override("embed_histories"):
            return self.embed_histories(histories)
        history_count = histories.shape[0]
        # One or two empty rows are appended, so that the row count is neither 1, which broadcasts,
        # nor `n_users`. An override that uses the fitted users' rows then fails with a shape
        # mismatch, instead of returning wrong factors.
        padded = histories.copy()
        padded.resize(history_count + 1 + (history_count + 1 == self.n_users), self.n_items)
        proxy = copy.copy(self)
        vars(proxy).update(self.create_fold_in_methods(padded), _cache=dict(self._cache))
        message = (
            f"{type(self).__name__} overrides compute_factors or forward in a way that applies "
            "only to the fitted users: override embed_histories too, to score other histories"
        )
        try:
            user_factors = proxy.compute_factors()[0]
        except (RuntimeError, IndexError, ValueError) as error:
            raise SpectralError(message) from error
        if len(user_factors) != padded.shape[0]:
            raise SpectralError(message)
        return user_factors[:history_count]

    def create_fold_in_methods(self, histories: sp.csr_array) -> dict[str, Callable[..., Any]]:
        """Return, by name, the methods that `fold_in` replaces in a copy of the model.

        With them, `compute_factors` returns the factors of `histories` as its user factors.

        Args:
            histories: A binary matrix of shape (history_count, n_items).
        """

        def embed_histories(fitted_histories: sp.csr_array) -> Tensor:
            if fitted_histories is not self.history:
                raise ValueError("compute_factors embeds a matrix other than self.history")
            return self.embed_histories(histories)

        return {"embed_histories": embed_histories}

    # Scoring

    def create_user_scorer(self, users: Tensor) -> Scorer:
        """Create a scorer for users who were in the fit.

        Args:
            users: User indices of shape (user_count,), on the model's device.
        """
        user_factors, products = self._get_packed_factors()
        return FunctionScorer(
            lambda rows: products(user_factors.index_select(0, users[rows])), products.batch_size
        )

    def create_history_scorer(self, histories: sp.csr_array) -> Scorer:
        """Create a scorer for histories, which need not have been part of the fit.

        Args:
            histories: A binary matrix of shape (history_count, n_items).
        """
        _, products = self._get_packed_factors()
        return FunctionScorer(
            lambda rows: products(self.fold_in(histories[rows])), products.batch_size
        )

    def create_interaction_scorer(self, interactions: Interactions) -> Scorer:
        """Create a scorer for new histories, whose repeats, times and weights a model may use.

        Args:
            interactions: Rows with the model's item indices, and one user index per history.
        """
        return self.create_history_scorer(to_binary_matrix(interactions))

    def create_similarity_scorer(self, items: Tensor) -> Scorer:
        """Create a scorer of the similarity of each of `items` to all items.

        Args:
            items: Item indices of shape (query_count,), on the model's device.
        """
        products = self.get_or_compute(
            "similarity_vectors",
            lambda: self._pack_item_vectors(normalize(self.compute_similarity_vectors())),
            self._get_tensor_versions(),
        )
        return FunctionScorer(
            lambda rows: products(products.matrix[items[rows]]), products.batch_size
        )

    def compute_contributions(self, history: NDArray, item: int) -> Tensor:
        """Compute what each item of a history adds to a score.

        Args:
            history: The distinct item indices of one user, in ascending order.
            item: The index of the scored item.

        Raises:
            SpectralError: The model's scores are not linear in the history.
        """
        raise SpectralError(
            f"{type(self).__name__} cannot explain a score: "
            "its scores are not sums over the items of the history"
        )

    def explain_score(self, interactions: Interactions, item: int) -> Explanation:
        """Decompose one user's score for one item.

        Args:
            interactions: The rows of that user only.
            item: The index of the scored item.
        """
        history = np.unique(interactions.items).astype(np.int64)
        return Explanation(self.compute_contributions(history, item))

    def compute_popularity_scale(self, beta_tilde: float) -> Tensor:
        """Compute the positive (n_items,) factors that convert the scores to another `beta_tilde`.

        Args:
            beta_tilde: The target popularity exponent.

        Raises:
            SpectralError: The model has no popularity exponent.
        """
        raise SpectralError(
            f"{type(self).__name__} has no beta_tilde: "
            "only PSGE, SGMC, PureSVD, GFCF and AutoPSGE have a popularity exponent"
        )


class ClosedFormModel(SpectralModel):
    """The base class of the models that are fitted by a single call of `solve`, without epochs.

    A subclass registers its buffers in `build`, fills them in `solve`, and derives the factors of
    `scores = U V^T` from them in `compute_factors` and `embed_histories`.

    Args:
        interactions: The training rows.
        options: The validated config keys, as an instance of `options_class`.
        device: The device on which `solve` runs.
        seed: The seed for any random draws in `solve`.

    Attributes:
        fitted: A boolean scalar buffer that is true once `solve` has run.
    """

    fitted: Tensor

    @override
    def build(self) -> None:
        """Register the buffer `fitted`, and a placeholder parameter for RecBole's optimizer.

        Raises:
            SpectralError: The model has no factors, but a subclass overrides a hook for them.
        """
        if not self.has_vectors:
            reject_overrides(
                type(self),
                ("compute_factors", "embed_histories"),
                "but its scores are not dot products of vectors: "
                "override create_user_scorer and create_interaction_scorer",
            )
        self.placeholder = torch.nn.Parameter(torch.zeros(1))
        self.register_buffer("fitted", torch.tensor(False))

    @property
    @override
    def is_deterministic(self) -> bool:
        # Options are selected on a random holdout, and a custom `solve` may draw random numbers.
        return not (self.selected_options or self.has_override("solve"))

    def solve(self) -> None:
        """Compute the model's buffers from `self.history`, which is R.

        This hook runs once per fit, without gradients. Loading a checkpoint does not call it.
        """

    def predict_cold_factors(self) -> None:
        """Derive the state of the cold items from `feature_matrix`. It runs after `solve`."""

    @torch.no_grad()
    def fit(self) -> None:
        """Call `solve`, unless the model is already fitted or was loaded from a checkpoint."""
        if not self.fitted:
            release_freed_memory()
            self.solve()
            if self.feature_matrix is not None:
                self.predict_cold_factors()
            release_freed_memory()
            self.fitted.fill_(True)

    @override
    def _get_packed_factors(self) -> tuple[Tensor, DotProducts]:
        self.fit()
        return super()._get_packed_factors()


class TrainableModel(SpectralModel):
    """A model that is trained by gradient descent on (user, positive, negative) triples.

    Attributes:
        resamples_graphs: Whether the loss uses new random tensors in each epoch, which a CUDA graph
            would not capture.
        generator: The source of those tensors. None is torch's global generator.
        epoch_counts: The number of full-batch epochs of the fit from random weights, followed by
            the total after each later warm start. It is empty after mini-batch training.
    """

    resamples_graphs = False
    generator: torch.Generator | None = None
    epoch_counts: Sequence[int] = ()

    def require_training_memory(self, batch_size: int) -> None:
        """Raise SpectralError if training with `batch_size` does not fit in memory."""

    def embed_training_nodes(self, rows: NodeRows) -> tuple[Embeddings, Embeddings]:
        """Return the final embeddings of a training step, and the weights that are penalized.

        Args:
            rows: The user indices and the item indices to return. None selects all.
        """
        raise NotImplementedError

    def compute_objective(self, batch: TrainingBatch) -> Tensor:
        """Implement `Objective`."""
        raise NotImplementedError

    def loss(self, users: Tensor, positives: Tensor, negatives: Tensor) -> Tensor:
        """Return the loss of a batch of triples, including regularization."""
        raise NotImplementedError


def compute_item_scale(model: SpectralModel, beta_tilde: float | None) -> Tensor | None:
    """Return the factor on each item's scores that applies `beta_tilde`, or None if it is None."""
    return None if beta_tilde is None else model.compute_popularity_scale(beta_tilde)


def _are_matrices_close(left: sp.csr_array, right: sp.csr_array | None) -> bool:
    return (
        right is not None
        and left.shape == right.shape
        and np.allclose((left - right).data, 0, atol=1e-5)
    )
