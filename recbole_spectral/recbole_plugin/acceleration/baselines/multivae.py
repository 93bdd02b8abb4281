"""Faster MultiVAE.

RecBole stores the input and the softmax as dense (batch_size, n_items) matrices. These patches use
a sparse input and compute the softmax in blocks.
"""

import scipy.sparse as sp
import torch
from recbole.data.interaction import Interaction
from recbole.model.general_recommender import MultiVAE
from torch import Tensor
from torch.nn.functional import pad

from recbole_spectral.data.csr import build_binary_matrix, normalize_by_degrees, with_values
from recbole_spectral.math.dense import DotProducts
from recbole_spectral.math.losses import compute_log_partition
from recbole_spectral.math.sparse import SparseMatrix, get_transposed_indices, multiply_sparse
from recbole_spectral.recbole_plugin.acceleration.baselines import (
    cache_for_evaluation,
    clear_evaluation_cache,
    patch_if_accelerated,
    sample_dropout_mask,
)
from recbole_spectral.recbole_plugin.patching import AnyCallable

_TYPICAL_BATCH_SIZE = 128  # users; a hint for the memory layout of `DotProducts`


def _build_histories(model: MultiVAE, interaction: Interaction) -> sp.csr_array:
    """Return the binary histories of the batch's users, of shape (batch_size, n_items)."""
    padded_items = model.history_item_id[interaction[model.USER_ID]].cpu().numpy()
    rows, columns = padded_items.nonzero()
    return build_binary_matrix(
        rows, padded_items[rows, columns], (len(padded_items), model.n_items)
    )


def _compute_hidden_state(
    model: MultiVAE, histories: sp.csr_array, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Run the autoencoder without its output layer.

    Args:
        model: Provides every layer except the first layer's weights.
        histories: Binary, of shape (batch_size, n_items).
        weights: The first layer's weights, of shape (n_items, hidden_size).

    Returns:
        The output layer's input, and the mean and the log variance of the latent distribution.
    """
    inputs = normalize_by_degrees(histories, 0.5, 0)  # Each row has L2 norm 1.
    if model.training and model.drop_out:
        # The mask is dense, so that it consumes the same random numbers as RecBole's dropout.
        keep_mask = sample_dropout_mask(weights, histories.shape, model.drop_out)
        items, users = get_transposed_indices(histories, weights.device)
        values = inputs.data * keep_mask[users, items].cpu().numpy()
        # Rescale as dropout does. `or 1` avoids a division by zero if every value is dropped.
        inputs = with_values(inputs, values / (1 - model.drop_out or 1))
    projected = multiply_sparse(SparseMatrix(inputs, weights.device, weights.dtype), weights)
    encoded = model.encoder[1:](projected + model.encoder[0].bias)
    mean, log_variance = encoded.tensor_split([model.lat_dim // 2], 1)
    return model.decoder[:-1](model.reparameterize(mean, log_variance)), mean, log_variance


@patch_if_accelerated(MultiVAE, "calculate_loss")
def _compute_sparse_loss(
    _original: AnyCallable, model: MultiVAE, interaction: Interaction
) -> Tensor:
    """Return the mean of the multinomial negative log-likelihood and the annealed KL term."""
    clear_evaluation_cache(model)
    # `update` is RecBole's count of training steps.
    model.update += 1
    kl_weight = model.anneal_cap
    if model.total_anneal_steps > 0:
        kl_weight = min(kl_weight, model.update / model.total_anneal_steps)
    histories = _build_histories(model, interaction)
    hidden, mean, log_variance = _compute_hidden_state(model, histories, model.encoder[0].weight.T)
    kl_divergence = -0.5 * (1 + log_variance - mean.square() - log_variance.exp()).sum()
    # With the bias as an extra dimension, the logits are `hidden @ items.T`.
    output_layer = model.decoder[-1]
    hidden = pad(hidden, (0, 1), value=1)
    items = torch.cat([output_layer.weight, output_layer.bias[:, None]], 1)
    history_sums = multiply_sparse(SparseMatrix(histories, items.device, items.dtype), items)
    log_partition = compute_log_partition(hidden, items, hidden.new_tensor(histories.sum(1)))
    negative_log_likelihood = log_partition - (hidden * history_sums).sum()
    return (negative_log_likelihood + kl_weight * kl_divergence) / len(hidden)


@patch_if_accelerated(MultiVAE, "full_sort_predict")
def _score_sparse_histories(
    original: AnyCallable, model: MultiVAE, interaction: Interaction
) -> Tensor:
    """In evaluation, score with weight layouts that are computed once for all batches."""
    if model.training or torch.is_grad_enabled():
        return original(model, interaction)
    output_layer = model.decoder[-1]
    input_weights, multiply_by_items = cache_for_evaluation(
        model,
        lambda: (
            model.encoder[0].weight.T.contiguous(),
            DotProducts(output_layer.weight.detach(), _TYPICAL_BATCH_SIZE),
        ),
    )
    hidden, _, _ = _compute_hidden_state(model, _build_histories(model, interaction), input_weights)
    return multiply_by_items(hidden).add_(output_layer.bias).view(-1)
