"""The spectrum of an interaction graph, on which LightGCN's layers act as a low-pass filter."""

from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
from recbole.data.interaction import Interaction
from recbole.utils import ModelType
from torch import Tensor

from recbole_spectral.checkpoint.format import Checkpoint
from recbole_spectral.config.values import ConfigFiles, PathLike, Settings, read_config_files
from recbole_spectral.data.csr import compute_degrees, normalize_by_degrees
from recbole_spectral.errors import SpectralError, wrap_memory_errors
from recbole_spectral.experiments.plans import SpectrumPlan
from recbole_spectral.experiments.reporting import plots
from recbole_spectral.io.locks import lock_directory
from recbole_spectral.io.output import OutputSet
from recbole_spectral.math.graph_filters import compute_layer_mean_response
from recbole_spectral.math.sparse import SparseMatrix
from recbole_spectral.math.svd import TruncatedSVD, compute_truncated_svd, estimate_svd_memory
from recbole_spectral.recbole_plugin.checkpoint.state import read_checkpoint_with_settings
from recbole_spectral.recbole_plugin.config import unused_keys
from recbole_spectral.recbole_plugin.config.building import build_config
from recbole_spectral.recbole_plugin.data.extraction import extract_binary_matrix
from recbole_spectral.recbole_plugin.data.fingerprints import DATASET_KEYS
from recbole_spectral.recbole_plugin.data.preparation import load_data
from recbole_spectral.recbole_plugin.training.model_building import load_model
from recbole_spectral.runtime.devices import CPU
from recbole_spectral.runtime.memory import require_memory
from recbole_spectral.serving.recommender import Recommender

# The config keys that affect the binary training matrix, and that `spectrum` therefore accepts.
_DATA_KEYS = {*DATASET_KEYS, "data_path", "eval_args", "refit"} - {"repeatable", "WEIGHT_FIELD"}
_MIN_SINGULAR_VALUE = 1e-20  # Avoids a division by zero.
type _Embeddings = tuple[Tensor, Tensor]  # Of shapes (n_users, size) and (n_items, size).


@wrap_memory_errors()
def spectrum(
    dataset: str | None = None,
    checkpoint: PathLike | None = None,
    *,
    rank: int = 256,
    depth: int = 4,
    out: PathLike | None = None,
    config_files: ConfigFiles = (),
    **settings: Any,
) -> pd.DataFrame:
    """Compute the spectrum of the training graph, like the command `recbole-spectral spectrum`.

    The singular values are those of D_u^(-1/2) R D_i^(-1/2), where R is the binary user-item
    matrix, and D_u and D_i contain its degrees. They are also the leading eigenvalues of the
    normalized adjacency matrix, over which LightGCN propagates.

    Args:
        dataset: The name of a dataset, whose training split is analyzed.
        checkpoint: A saved model with user and item embeddings, instead of `dataset`.
        rank: The number of singular values. It is capped at the number of users or of items.
        depth: The largest number of LightGCN layers whose filter is computed, from 1 to 8.
        out: A directory for `spectrum.csv`, `spectrum.pdf` and `spectrum.png`. By default nothing
            is written.
        config_files: One or several YAML files of config keys.
        **settings: Config keys that define the data and its split.

    Returns:
        One row per singular value, in descending order, with the columns `k` (counted from 1),
        `singular_value`, and `filter_L` for each L up to `depth`: the response
        (1 + s + ... + s^L) / (L + 1) of L layers at the singular value s. A checkpoint adds
        `share`, the fraction of the final embeddings' squared norm that is in the span of the
        first k eigenvectors; `share_at_layer_0`, the same before propagation, for graph models;
        and `share_by_chance`, the expected fraction for random embeddings.

    Raises:
        SpectralError: If `rank` or `depth` is out of range, a key does not affect the data, the
            model has no embeddings, or the SVD needs more memory than is available.

    Examples:
        >>> spectrum("ml-100k", rank=8)["singular_value"].round(3).tolist()[0]
        1.0
    """
    plan = SpectrumPlan.from_config({"rank": rank, "depth": depth})
    if dataset:
        settings["dataset"] = dataset
    if out is None:
        return _compute_spectrum(plan, checkpoint, config_files, settings)
    with lock_directory(out):
        output = OutputSet(out, "spectrum", ["spectrum.csv", "spectrum.pdf", "spectrum.png"])
        table = _compute_spectrum(plan, checkpoint, config_files, settings)
        plots.save_figure(output, "spectrum", plots.plot_spectrum(table, plan.depth), table)
    return table


def _compute_spectrum(
    plan: SpectrumPlan, checkpoint: PathLike | None, config_files: ConfigFiles, settings: Settings
) -> pd.DataFrame:
    embeddings: list[_Embeddings] = []
    if checkpoint is None:
        history = _load_history(config_files, settings)
    else:
        history, embeddings = _load_embeddings(checkpoint, config_files, settings)
    node_counts = [int(np.count_nonzero(degrees)) for degrees in compute_degrees(history)]
    rank = min(plan.rank, *node_counts)
    matrix = SparseMatrix(normalize_by_degrees(history, 0.5, 0.5))
    require_memory(
        estimate_svd_memory(history, rank), CPU, f"a spectrum of rank {rank}", "lower rank"
    )
    svd = compute_truncated_svd(matrix, rank, seed=0)
    table = pd.DataFrame({"k": np.arange(1, rank + 1), "singular_value": svd.values.numpy()})
    for depth in range(1, plan.depth + 1):
        table[f"filter_{depth}"] = compute_layer_mean_response(svd.values.numpy(), depth)
    for column, pair in zip(("share", "share_at_layer_0"), embeddings, strict=False):
        table[column] = _compute_energy_fractions(matrix, svd, pair)
    if embeddings:
        table["share_by_chance"] = table["k"] / sum(node_counts)
    return table


def _load_history(config_files: ConfigFiles, settings: Settings) -> sp.csr_array:
    """Return the binary matrix of the interactions that a model would be fitted on."""
    if "model" in settings:
        raise SpectralError("a dataset's spectrum does not accept model: pass a checkpoint")
    config = build_config(settings | {"model": "MostPop"}, config_files, is_shared=True)
    unused_keys.require_accepted_keys(config, _DATA_KEYS, "a dataset's spectrum")
    splits = load_data(config).splits
    return extract_binary_matrix(splits.get_training_data(refitted=bool(config["refit"])))


@torch.no_grad()
def _load_embeddings(
    path: PathLike, config_files: ConfigFiles, settings: Settings
) -> tuple[sp.csr_array, list[_Embeddings]]:
    """Return a saved model's binary training matrix, and a list of its embeddings.

    The list contains the final embeddings, which produce the scores, followed by the learned
    embeddings before propagation (layer 0). A model may have only one of the two.
    """
    checkpoint = read_checkpoint_with_settings(
        path, trust_pickle=settings.get("trust_pickle") is True
    )
    model: Any
    if "histories" in checkpoint:  # The checkpoint is servable, so it needs no dataset.
        overrides: Settings = read_config_files(config_files) | settings | {"use_gpu": False}
        model = Recommender.load(path, **overrides).model
        history = model.history
        final_embeddings = model.compute_embeddings()
    else:
        model, history = _load_builtin_model(checkpoint, config_files, settings)
        final_embeddings = _propagate_builtin_model(model)
    embeddings = [pair for pair in (final_embeddings, _find_learned_embeddings(model)) if pair]
    if not embeddings or embeddings[0][0].shape[1] != embeddings[0][1].shape[1]:
        raise _create_no_embeddings_error(checkpoint)
    return history, embeddings


def _create_no_embeddings_error(checkpoint: Checkpoint) -> SpectralError:
    return SpectralError(
        f"{checkpoint['settings']['model']} has no user and item embeddings; "
        "for the spectrum alone, pass --dataset instead of a checkpoint"
    )


def _load_builtin_model(
    checkpoint: Checkpoint, config_files: ConfigFiles, settings: Settings
) -> tuple[torch.nn.Module, sp.csr_array]:
    """Load the checkpoint's dataset, and return the model and its binary training matrix."""
    config = build_config(settings | {"use_gpu": False}, config_files, checkpoint["settings"])
    unused_keys.require_accepted_keys(config, _DATA_KEYS, "a checkpoint's spectrum")
    if config["MODEL_TYPE"] != ModelType.GENERAL:
        raise _create_no_embeddings_error(checkpoint)
    splits = load_data(config).splits
    model = load_model(checkpoint, config, splits).eval()
    return model, extract_binary_matrix(splits.get_training_data(model.fit_state.is_refitted))


def _propagate_builtin_model(model: Any) -> _Embeddings | None:
    """Return the final embeddings of a builtin graph model, or None for another model.

    Such a model caches them in `restore_user_e` and `restore_item_e` when it scores any user.
    """
    if not hasattr(model, "restore_user_e"):
        return None
    model.restore_user_e = None
    model.full_sort_predict(Interaction({model.USER_ID: torch.tensor([1])}))
    return model.restore_user_e, model.restore_item_e


def _find_learned_embeddings(model: object) -> _Embeddings | None:
    users = getattr(model, "user_embedding", None)
    items = getattr(model, "item_embedding", None)
    if isinstance(users, torch.nn.Embedding) and isinstance(items, torch.nn.Embedding):
        return users.weight, items.weight
    return None


@torch.no_grad()
def _compute_energy_fractions(
    matrix: SparseMatrix, svd: TruncatedSVD, embeddings: _Embeddings
) -> np.ndarray:
    """Return |X_k^T E|^2 / |E|^2 for each k, as an array of shape (rank,).

    E stacks the user and item embeddings of the nodes that have edges. X_k contains the first k
    eigenvectors of the adjacency matrix. Each is [u; v] / sqrt(2), where u = `matrix` @ v / s for
    a right singular vector v with the singular value s.
    """
    users, items = (
        embedding.float() * torch.from_numpy(degrees > 0)[:, None]
        for embedding, degrees in zip(embeddings, compute_degrees(matrix.scipy_matrix), strict=True)
    )
    singular_values = svd.values.clamp_min(_MIN_SINGULAR_VALUE)[:, None]
    user_projections = svd.right_vectors.T @ (matrix.T @ users) / singular_values
    energies = (user_projections + svd.right_vectors.T @ items).double().square().sum(1) / 2
    total_energy = users.double().square().sum() + items.double().square().sum()
    return (energies.cumsum(0) / total_energy).numpy()
