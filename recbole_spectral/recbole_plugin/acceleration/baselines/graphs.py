"""Faster LightGCN, SGL, NGCF and GCMC.

RecBole multiplies with COO matrices, and computes the final embedding of every node in each
training step. These patches use `SparseMatrix`, and compute only the rows that a batch reads.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, override

import numpy as np
import scipy.sparse as sp
import torch
from recbole.data.interaction import Interaction
from recbole.model.general_recommender import GCMC, NGCF, SGL, LightGCN
from torch import Tensor
from torch.nn.functional import leaky_relu, normalize
from torch.overrides import TorchFunctionMode

from recbole_spectral.data.csr import build_binary_matrix, scale_matrix
from recbole_spectral.math.losses import compute_log_partition
from recbole_spectral.math.propagation import Graph, propagate
from recbole_spectral.math.sparse import SparseMatrix, multiply_sparse
from recbole_spectral.recbole_plugin.acceleration.baselines import (
    cache_for_evaluation,
    patch_if_accelerated,
    sample_dropout_mask,
)
from recbole_spectral.recbole_plugin.patching import AnyCallable

_DEGREE_EPSILON = 1e-7  # RecBole adds it to each degree to avoid a division by zero.
_NEGATIVE_SLOPE = 0.2  # of the leaky ReLU in RecBole's NGCF
_MIN_NORM = 1e-12  # the default `eps` of `normalize`


def _to_csr(matrix: Tensor) -> sp.csr_array:
    """Convert a sparse COO tensor, which may be uncoalesced."""
    rows, columns = matrix._indices().int().cpu().numpy()
    return sp.csr_array((matrix._values().cpu().numpy(), (rows, columns)), tuple(matrix.shape))


def _convert_once[T](matrix: Tensor, attribute: str, convert: Callable[[sp.csr_array], T]) -> T:
    """Return `convert(_to_csr(matrix))`, cached as an attribute of `matrix`."""
    if attribute not in vars(matrix):
        setattr(matrix, attribute, convert(_to_csr(matrix)))
    return getattr(matrix, attribute)


def _multiply_coo(matrix: Tensor, block: Tensor) -> Tensor:
    """Return `torch.sparse.mm(matrix, block)`, computed with `SparseMatrix`."""
    converted = _convert_once(
        matrix, "cached_sparse_matrix", lambda csr: SparseMatrix(csr, matrix.device, matrix.dtype)
    )
    return multiply_sparse(converted, block)


class _SparseProductMode(TorchFunctionMode):
    """A context that redirects `torch.sparse.mm` of a constant COO matrix to `_multiply_coo`."""

    @override
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.sparse.mm and args[0].is_sparse and not args[0].requires_grad:
            return _multiply_coo(*args)
        return function(*args, **kwargs or {})


@patch_if_accelerated(LightGCN, "get_norm_adj_mat", include_subclasses=True)
@patch_if_accelerated(NGCF, "get_norm_adj_mat", include_subclasses=True)
@patch_if_accelerated(GCMC, "get_norm_adj_mat", include_subclasses=True)
def _build_normalized_adjacency(_original: AnyCallable, model: LightGCN | NGCF | GCMC) -> Tensor:
    """Return D^-1/2 A D^-1/2 as a COO tensor, computed with scipy.

    A is the adjacency matrix of the user-item graph, and D is the diagonal matrix of its degrees.
    RecBole fills a Python dict with one entry per edge, which is slow.
    """
    pairs = model.interaction_matrix
    history = build_binary_matrix(pairs.row, pairs.col, pairs.shape)
    adjacency = sp.block_array([[None, history], [history.T, None]], format="csr")
    scale = (np.diff(adjacency.indptr) + _DEGREE_EPSILON) ** -0.5
    normalized = scale_matrix(adjacency, scale, scale).tocoo()
    indices = torch.tensor(np.stack([normalized.row, normalized.col])).long()
    values = torch.tensor(normalized.data).float()
    return torch.sparse_coo_tensor(indices, values, normalized.shape, check_invariants=False)


@dataclass
class _PartialEmbeddings:
    """A subset of the rows of an embedding matrix, indexed like the full matrix.

    Attributes:
        rows: The indices of the available rows, in ascending order.
        values: Their embeddings, of shape (len(rows), embedding_size).
    """

    rows: Tensor
    values: Tensor

    def __getitem__(self, indices: Tensor) -> Tensor:
        return self.values.index_select(0, torch.searchsorted(self.rows, indices.contiguous()))


type _Embeddings = Tensor | _PartialEmbeddings


@patch_if_accelerated(LightGCN, "calculate_loss")
@patch_if_accelerated(SGL, "calculate_loss")
@patch_if_accelerated(NGCF, "calculate_loss")
def _restrict_forward_to_batch(
    original: AnyCallable, model: LightGCN | SGL | NGCF, interaction: Interaction
) -> Tensor:
    """Run RecBole's loss with `model.batch_rows` set, so `forward` computes only those rows."""
    items = torch.cat([interaction[model.ITEM_ID], interaction[model.NEG_ITEM_ID]])
    model.batch_rows = interaction[model.USER_ID].unique(), items.unique()
    try:
        return original(model, interaction)
    finally:
        del model.batch_rows


@patch_if_accelerated(LightGCN, "forward")
@patch_if_accelerated(SGL, "forward")
def _propagate_and_average(
    _original: AnyCallable, model: LightGCN | SGL, graph: Tensor | list[Tensor] | None = None
) -> tuple[_Embeddings, ...]:
    """Return the mean over the layers of the user embeddings and of the item embeddings.

    `graph` is SGL's argument: one adjacency matrix, or one per layer.
    """
    adjacency = model.norm_adj_matrix if graph is None else graph
    rows = getattr(model, "batch_rows", (None, None))
    if adjacency is getattr(model, "sub_graph2", None):
        # Compute all rows of SGL's second augmented graph, because the contrastive loss uses each
        # of its nodes as a negative.
        rows = None, None
    user_weights = model.user_embedding.weight
    matrices = adjacency if isinstance(adjacency, list) else [adjacency] * model.n_layers
    graphs = [
        _convert_once(
            matrix, "graph", lambda csr: Graph.from_adjacency(csr, model.n_users, user_weights)
        )
        for matrix in matrices
    ]
    layers_by_side = propagate(graphs, user_weights, model.item_embedding.weight, rows)
    means = (reduce(torch.add, layers) / len(layers) for layers in layers_by_side)
    return tuple(
        mean if side_rows is None else _PartialEmbeddings(side_rows, mean)
        for side_rows, mean in zip(rows, means, strict=True)
    )


@patch_if_accelerated(SGL, "calc_ssl_loss")
def _compute_contrastive_loss(
    _original: AnyCallable, model: SGL, users: Tensor, items: Tensor, *views: Tensor
) -> Tensor:
    """Compute SGL's InfoNCE loss once per distinct user and item of the batch.

    RecBole stores a (batch_size, node_count) matrix of logits instead. A view is the embeddings of
    one augmented graph. `views` contains the user embeddings of the two views, then their item
    embeddings.
    """

    def compute_info_nce(indices: Tensor, first_view: _Embeddings, second_view: Tensor) -> Tensor:
        rows, counts = indices.unique(return_counts=True)
        anchors = normalize(first_view[rows]) / model.ssl_tau
        nodes = normalize(second_view)
        weights = counts.to(nodes)
        positive_logit_sum = (anchors * nodes.index_select(0, rows)).sum(1) @ weights
        log_partition = compute_log_partition(anchors, nodes, weights, 1 / model.ssl_tau)
        return log_partition - positive_logit_sum

    loss = compute_info_nce(users, *views[:2]) + compute_info_nce(items, *views[2:])
    return loss * model.ssl_weight


@patch_if_accelerated(NGCF, "forward")
def _propagate_ngcf(original: AnyCallable, model: NGCF) -> tuple[_Embeddings, ...]:
    """In a training step, apply the last layer's dense operations to the batch's rows only."""
    if not hasattr(model, "batch_rows"):
        with _SparseProductMode():
            return original(model)
    users, items = model.batch_rows
    rows = torch.cat([users, items + model.n_users])
    graph = model.norm_adj_matrix
    if model.node_dropout:
        graph = model.sparse_dropout(graph)
    probability = model.message_dropout if model.training else 0
    embeddings = model.get_ego_embeddings()
    outputs = [embeddings.index_select(0, rows)]
    for layer in model.GNNlayers:
        # The mask covers every node, even in the last layer, so that it consumes the same random
        # numbers as RecBole's dropout.
        keep_mask = sample_dropout_mask(embeddings, (len(embeddings), layer.out_dim), probability)
        messages = _multiply_coo(graph, embeddings)
        is_last_layer = layer is model.GNNlayers[-1]
        if is_last_layer:
            embeddings = outputs[-1]
            messages = messages.index_select(0, rows)
            keep_mask = keep_mask[rows]
        embeddings = layer.linear(embeddings + messages).add_(
            layer.interActTransform(embeddings * messages)
        )
        embeddings = _Activation.apply(embeddings, keep_mask)
        outputs.append(embeddings if is_last_layer else embeddings.index_select(0, rows))
    user_outputs, item_outputs = torch.cat(outputs, 1).split([len(users), len(items)])
    return _PartialEmbeddings(users, user_outputs), _PartialEmbeddings(items, item_outputs)


class _Activation(torch.autograd.Function):
    """NGCF's `normalize(dropout(leaky_relu(inputs)))`, computed in place.

    Dropout's factor 1 / (1 - p) is omitted, because the normalization cancels it.
    """

    @staticmethod
    @override
    def forward(ctx: Any, inputs: Tensor, keep_mask: Tensor) -> Tensor:
        outputs = leaky_relu(inputs, _NEGATIVE_SLOPE).mul_(keep_mask)
        inverse_norms = 1 / outputs.norm(dim=1, keepdim=True).clamp_min(_MIN_NORM)
        ctx.save_for_backward(outputs.mul_(inverse_norms), inverse_norms, keep_mask)
        return outputs

    @staticmethod
    @override
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # For y = x / |x| and the gradient g of y, the gradient of x is (g - (g . y) y) / |x|.
        outputs, inverse_norms, keep_mask = ctx.saved_tensors
        buffer = gradient * outputs
        projections = buffer.sum(1, keepdim=True)
        torch.addcmul(gradient, outputs, projections, value=-1, out=buffer)
        buffer.mul_(inverse_norms).mul_(keep_mask)
        return torch.ops.aten.leaky_relu_backward(buffer, outputs, _NEGATIVE_SLOPE, True), None


@patch_if_accelerated(GCMC, "forward")
def _cache_gcmc_encoding(
    _original: AnyCallable, model: GCMC, user_x: Tensor, item_x: Tensor, *indices: Tensor | None
) -> Tensor:
    """Encode the graph once per evaluation; RecBole encodes it again for each batch."""
    with _SparseProductMode():
        embeddings = cache_for_evaluation(model, partial(model.GcEncoder, user_x, item_x))
    return model.BiDecoder(*embeddings, *indices)
