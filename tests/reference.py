"""Dense float64 reference implementations of the models and metrics.

`history` is the binary (users, items) matrix R, whose row 0 and column 0 are padding. The nodes of
a graph are the users followed by the items.
"""

from itertools import product

import numpy as np
import torch
from scipy.stats import spearmanr
from torch.nn.functional import normalize, softplus


def to_dense_matrix(dataset):
    """Return R for a RecBole dataset."""
    history = np.zeros((dataset.user_num, dataset.item_num))
    history[dataset.inter_feat["user_id"], dataset.inter_feat["item_id"]] = 1
    return history


def compute_degree_matrix(degrees, exponent):
    """Compute diag(degrees)^exponent, with 0 for a zero degree."""
    return np.diag([degree**exponent if degree else 0.0 for degree in degrees])


def normalize_matrix(matrix, row_exponent, column_exponent):
    """Divide each entry by powers of its row sum and of its column sum."""
    row_scale = compute_degree_matrix(matrix.sum(1), -row_exponent)
    column_scale = compute_degree_matrix(matrix.sum(0), -column_exponent)
    return row_scale @ matrix @ column_scale


def compute_psge_scores(history, rank, alpha, beta, beta_tilde):
    """Compute R D_I^-beta Q Q^T D_I^beta_tilde."""
    vectors = np.linalg.svd(normalize_matrix(history, alpha, beta)).Vh[:rank].T
    input_scale = compute_degree_matrix(history.sum(0), -beta)
    output_scale = compute_degree_matrix(history.sum(0), beta_tilde)
    return history @ input_scale @ vectors @ vectors.T @ output_scale


def compute_gfcf_scores(history, rank, low_pass_weight):
    """Compute R R~^T R~ plus the weighted scores of SGMC."""
    normalized = normalize_matrix(history, 0.5, 0.5)
    low_pass_scores = compute_psge_scores(history, rank, 0.5, 0.5, 0.5)
    return history @ normalized.T @ normalized + low_pass_weight * low_pass_scores


def compute_autopsge_scores(history, rank, alpha, beta, beta_tilde, response):
    """Compute the scores of AutoPSGE's spectral filter from a full eigendecomposition.

    `response` has 4 Chebyshev coefficients and 6 band weights for each of the 2 channels, followed
    by the 6 slopes of the bands.
    """
    item_degrees = history.sum(0)
    normalized = normalize_matrix(history, alpha, beta)
    values, vectors = np.linalg.eigh(normalized.T @ normalized)
    values = values[::-1]
    vectors = vectors[:, ::-1]
    log_degrees = np.log(np.maximum(item_degrees, 1))
    deviations = log_degrees - np.average(log_degrees, weights=item_degrees)
    z_scores = deviations / np.sqrt(np.average(deviations**2, weights=item_degrees))
    bands = np.split(vectors[:, :rank], [rank // divisor for divisor in (32, 16, 8, 4, 2)], axis=1)
    slopes = response[20:]
    scores = 0
    for weights, channel in zip(np.reshape(response[:20], (2, 10)), (1, z_scores), strict=True):
        inputs = history @ compute_degree_matrix(item_degrees, -beta) * channel
        polynomial = np.polynomial.Chebyshev([0, *weights[:4]], domain=[0, 1.01 * values[0]])
        scores += inputs @ (vectors * (polynomial(values) - polynomial(0))) @ vectors.T
        for band, weight, slope in zip(bands, weights[4:], slopes, strict=True):
            scores += weight * (inputs @ band @ band.T) * (1 + slope * z_scores)
    return scores @ compute_degree_matrix(item_degrees, beta_tilde)


def build_bipartite_matrix(history):
    """Build A = [[0, R], [R^T, 0]]."""
    n_users, n_items = history.shape
    return np.block(
        [[np.zeros((n_users, n_users)), history], [history.T, np.zeros((n_items, n_items))]]
    )


def compute_adjacency(history, r, self_loops=False):
    """Compute S = D^-r A D^-(1-r)."""
    adjacency = build_bipartite_matrix(history)
    if self_loops:
        adjacency += np.eye(len(adjacency))
    return torch.from_numpy(normalize_matrix(adjacency, r, 1 - r))


def compute_embeddings(weights, graphs, concatenate=False):
    """Propagate `weights` over one adjacency matrix per layer, and combine the layers."""
    layers = [weights]
    for adjacency in graphs:
        layers.append(adjacency @ layers[-1])
    return torch.cat(layers, 1) if concatenate else torch.stack(layers).mean(0)


def enumerate_triples(history, train_sampling, negative_exponent):
    """Return the users, positives, negatives and probabilities of all possible triples.

    Args:
        history: R.
        train_sampling: "user" if u is uniform, or "interaction" if (u, i) is.
        negative_exponent: j has a probability proportional to d_j to this power. None is uniform.
    """
    item_weights = np.ones(history.shape[1])
    if negative_exponent is not None:
        item_weights = compute_degree_matrix(history.sum(0), negative_exponent).diagonal()
    triples = []
    weights = []
    for user, row in enumerate(history):
        negatives = [item for item in range(1, len(row)) if not row[item] and item_weights[item]]
        pair_weight = 1 / max(row.sum(), 1) if train_sampling == "user" else 1
        negative_total = item_weights[negatives].sum()
        for positive, negative in product(np.flatnonzero(row), negatives):
            triples.append((user, positive, negative))
            weights.append(pair_weight * item_weights[negative] / negative_total)
    return *torch.from_numpy(np.array(triples).T), torch.from_numpy(weights / np.sum(weights))


def compute_weighted_correlation(first, second, probabilities):
    """Compute the Pearson correlation of two vectors whose elements have these probabilities."""
    covariance = torch.stack([first, second]).cov(correction=0, aweights=probabilities)
    return covariance[0, 1] / covariance.diagonal().prod().sqrt()


def compute_bpr_loss(embeddings, weights, users, positives, negatives, reg_weight):
    """Compute the mean BPR loss with its L2 penalty. The triples are node indices."""
    positive_scores = (embeddings[users] * embeddings[positives]).sum(1)
    negative_scores = (embeddings[users] * embeddings[negatives]).sum(1)
    penalty = sum(weights[nodes].square().sum() for nodes in (users, positives, negatives))
    ranking_loss = softplus(negative_scores - positive_scores).mean()
    return ranking_loss + reg_weight * penalty / (2 * len(users))


def compute_info_nce_losses(first_view, second_view, batch_nodes, all_nodes, temperature):
    """Compute the InfoNCE loss of each of `batch_nodes`, contrasted with `all_nodes`."""
    anchors = normalize(first_view)[batch_nodes]
    targets = normalize(second_view)
    logits = anchors @ targets[all_nodes].T / temperature
    positive_logits = (anchors * targets[batch_nodes]).sum(1) / temperature
    return logits.logsumexp(1) - positive_logits


def compute_contrastive_losses(views, n_users, user_nodes, item_nodes, temperature):
    """Compute InfoNCE(u) + InfoNCE(i) for each pair. Padding is not a node."""
    user_losses = compute_info_nce_losses(*views, user_nodes, slice(1, n_users), temperature)
    item_losses = compute_info_nce_losses(*views, item_nodes, slice(n_users + 1, None), temperature)
    return user_losses + item_losses


def compute_ppnw_weights(history, users, positives, negatives, strength, exponent, width):
    """Compute PPNW's weight of each triple."""
    novelty = np.log(history.sum() / np.maximum(history.sum(0), 1))
    min_novelty = novelty[history.any(0)].min()
    max_novelty = novelty[history.any(0)].max()

    def compute_pi(user, item):
        user_novelty = novelty[history[user] > 0] if history[user].any() else np.zeros(1)
        variance = max(user_novelty.var(), 1e-6)
        similarity = np.exp(-((user_novelty.mean() - novelty[item]) ** 2) / (2 * width * variance))
        scaled_novelty = (novelty[item] - min_novelty) / (max_novelty - min_novelty)
        return min(scaled_novelty, 1) ** exponent * similarity

    triples = zip(users.tolist(), positives.tolist(), negatives.tolist(), strict=True)
    return torch.tensor(
        [
            1 + strength * (compute_pi(user, positive) - compute_pi(user, negative))
            for user, positive, negative in triples
        ]
    )


def compute_keep_probabilities(history, drop_ratio):
    """Compute 1 - exp(-t / d_i), with t found by bisection on the expected number of edges."""
    item_degrees = np.maximum(history.sum(0), 1)
    keep_count = int(history.sum() * (1 - drop_ratio))
    low = 0
    high = 1e6
    for _ in range(80):
        middle = (low + high) / 2
        probabilities = 1 - np.exp(-middle / item_degrees)
        if (history * probabilities).sum() < keep_count:
            low = middle
        else:
            high = middle
    return probabilities


def compute_pc_scores(scores, history, strength, preference):
    """Apply popularity compensation to `scores`."""
    probabilities = 1 / (1 + np.exp(-scores))
    compensation = (preference * probabilities + 1 - preference) / np.maximum(history.sum(0), 1)
    is_unseen = (history == 0) & (np.arange(history.shape[1]) > 0)
    score_norms = np.linalg.norm(probabilities * is_unseen, axis=1, keepdims=True)
    compensation_norms = np.linalg.norm(compensation * is_unseen, axis=1, keepdims=True)
    return probabilities + strength * compensation * score_norms / compensation_norms


def select_top_k(scores, k):
    """Rank by descending score and then by ascending index. An item scored -inf becomes padding."""
    order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    return np.where(np.take_along_axis(scores, order, 1) == -np.inf, 0, order)


def compute_ndcg(recommendations, relevant_items, k):
    """Compute the mean NDCG@k of the users in `relevant_items`. Both arguments are by user."""
    discounts = 1 / np.log2(np.arange(k) + 2)
    values = []
    for user, relevant in relevant_items.items():
        ranked_items = zip(discounts, recommendations[user], strict=False)
        dcg = sum(discount for discount, item in ranked_items if item in relevant)
        values.append(dcg / discounts[: len(relevant)].sum())
    return np.mean(values)


def compute_novelty(recommendations, history):
    """Compute Nov, the mean normalized self-information of the recommended items."""
    user_count = history.any(1).sum()
    degrees = np.maximum(history.sum(0), 1)[recommendations[recommendations > 0]]
    return np.mean(-np.log2(degrees / user_count) / np.log2(user_count))


def compute_pru(recommendations, item_degrees):
    """Compute PRU over the users whose recommendations have at least two distinct degrees."""
    rows = [[item_degrees[item] for item in items if item] for items in recommendations]
    values = [-spearmanr(range(len(row)), row).statistic for row in rows if len(set(row)) > 1]
    return np.mean(values) if values else 0.0
