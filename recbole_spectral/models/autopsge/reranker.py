"""AutoPSGE's reranker: an ensemble of small MLPs that corrects the order of the candidates."""

import math
from itertools import pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear

from recbole_spectral.math.optimizers import AdamW
from recbole_spectral.models.autopsge.objective import LabeledCandidates, NdcgGain, SmoothNdcg
from recbole_spectral.progress import track_progress
from recbole_spectral.runtime.threads import map_in_threads

_RANK_FEATURE = 0  # The index of -log(rank).
_SCORE_FEATURE = 1  # The index of the candidate's score before reranking.
_FOLD_COUNT = 3
_LAYER_WIDTHS = (48, 24, 1)
_EPOCH_COUNT = 6
_SOFTMAX_FRACTION = 0.45  # Of the training steps. The remaining steps maximize the smooth NDCG.
_USERS_PER_STEP = 64
_SAMPLED_CANDIDATE_COUNT = 72  # Per user and training step.
_LEARNING_RATE = 1e-2
_WEIGHT_DECAY = 0.2
_NDCG_TEMPERATURE = 0.35  # The temperature of `SmoothNdcg`, in logits.
_MIN_RELATIVE_SCORE = 0.05  # Candidates below this fraction of the top score are ranked last.
_MIN_USER_COUNT = 600  # Distinct users with a hit. With fewer, the MLPs overfit the holdouts.
_WHITENING_USER_COUNT = 1000  # The sample from which the input normalization is estimated.
_USERS_PER_BATCH = 256  # Bounds the temporaries of passes over all features.

Network = list[Tensor]  # The weight and the bias of each layer, alternating.


class MlpReranker(NamedTuple):
    """Maps candidate features to logits: a fixed prior plus the mean output of the networks.

        inputs = (signed_log1p(features / scale) - mean) @ whitening

    Checkpoints store the fields by position.

    Attributes:
        scale: Shape (features,).
        mean: Shape (features,).
        whitening: Shape (features, features).
        networks: One per fold of the users, trained on the other folds.
    """

    scale: Tensor
    mean: Tensor
    whitening: Tensor
    networks: list[Network]

    def __call__(self, features: Tensor) -> Tensor:
        """Compute (users, candidates) logits from (users, candidates, features) features."""
        inputs = self.normalize_features(features)
        prior_logits, penalties = _compute_prior(features)
        total = sum(_apply_network(network, inputs) for network in self.networks)
        return prior_logits - penalties + total / len(self.networks)

    def normalize_features(self, features: Tensor) -> Tensor:
        """Convert features to the inputs of the networks."""
        return _compute_signed_log1p(features / self.scale).sub_(self.mean) @ self.whitening

    def to(self, reference: Tensor) -> Self:
        """Return the reranker on the device and with the dtype of `reference`."""
        return type(self)(
            self.scale.to(reference),
            self.mean.to(reference),
            self.whitening.to(reference),
            [[tensor.to(reference) for tensor in network] for network in self.networks],
        )


def _compute_signed_log1p(values: Tensor) -> Tensor:
    return values.abs().add_(1).log_().copysign_(values)


def _compute_prior(features: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the logits that the networks correct, and the penalties for very low scores.

    With s as a candidate's score relative to the user's top score, its logit is
    log(max(s, 0.02) / sqrt(rank)). The penalty of 100 is subtracted from the final logit if s is
    below `_MIN_RELATIVE_SCORE`.
    """
    scores = features[..., _SCORE_FEATURE]
    relative_scores = scores / scores.amax(1, keepdim=True).clamp_min(1e-20)
    logits = 0.5 * features[..., _RANK_FEATURE] + relative_scores.clamp_min(0.02).log()
    return logits, 100 * (relative_scores < _MIN_RELATIVE_SCORE)


def _apply_network(network: Network, inputs: Tensor) -> Tensor:
    outputs = linear(inputs, network[0], network[1])
    for weight, bias in zip(network[2::2], network[3::2], strict=True):
        outputs = linear(outputs.relu_(), weight, bias)
    return outputs[..., 0]


def _fit_normalization(sample: Tensor) -> MlpReranker:
    """Create a reranker without networks from a sample of shape (candidates, features)."""
    scale = sample.abs().mean(0).clamp_min(1e-20)
    values = _compute_signed_log1p(sample / scale).double()
    deviations = values.std(0)
    inverse_deviations = torch.where(deviations > 1e-4, 1 / deviations, 0)
    eigenvalues, eigenvectors = torch.linalg.eigh((values * inverse_deviations).T.cov())
    # Adding 0.02 to the eigenvalues limits the amplification of nearly constant directions.
    whitening = inverse_deviations[:, None] * eigenvectors * (eigenvalues + 0.02).rsqrt()
    return MlpReranker(scale, values.mean(0).to(scale), whitening.to(scale), networks=[])


def _sample_candidates(
    prior_logits: Tensor, labels: LabeledCandidates, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Sample each user's candidates for one training step, by priority sampling.

    The hits take precedence. Another candidate has the sampling weight exp(prior logit).

    Returns:
        The sampled columns, and the number of candidates that each one represents.
    """
    weights = (prior_logits - prior_logits.amax(1, keepdim=True)).exp()
    weights.masked_fill_(~labels.is_valid, 1e-20).masked_fill_(labels.hits, 1e10)
    priorities = weights / torch.rand(weights.shape, generator=generator).add_(1e-7).to(weights)
    if weights.shape[1] <= _SAMPLED_CANDIDATE_COUNT:
        return priorities.argsort(1), torch.ones_like(priorities)
    top = priorities.topk(_SAMPLED_CANDIDATE_COUNT + 1)
    columns = top.indices[:, :-1]
    return columns, (top.values[:, -1:] / weights.gather(1, columns)).clamp_min_(1)


def _initialize_network(inputs: Tensor, generator: torch.Generator) -> Network:
    network = []
    for input_width, width in pairwise((inputs.shape[2], *_LAYER_WIDTHS)):
        weight = (2 * torch.rand(width, input_width, generator=generator) - 1) / input_width**0.5
        network += [weight, torch.zeros(width)]
    return [tensor.to(inputs).requires_grad_() for tensor in network]


def _compute_log_likelihood(
    logits: Tensor, labels: LabeledCandidates, sample_weights: Tensor
) -> Tensor:
    """Compute the mean log-probability of the hits under a softmax over the candidates."""
    weighted_logits = (logits + sample_weights.log()).masked_fill(~labels.is_valid, -1e4)
    by_user = (weighted_logits.log_softmax(1) * labels.hits).sum(1)
    return (by_user * labels.compute_inverse_ideal_dcg()).mean()


@torch.enable_grad()
def _train_network(
    inputs: Tensor, prior_logits: Tensor, labels: LabeledCandidates, rows: Tensor, seed: int
) -> Network:
    """Train one network on the users at `rows`: first on a softmax, then on the smooth NDCG."""
    generator = torch.Generator().manual_seed(seed)
    network = _initialize_network(inputs, generator)
    batches = [
        batch
        for _ in range(_EPOCH_COUNT)
        for batch in rows[torch.randperm(len(rows), generator=generator)].split(_USERS_PER_STEP)
    ]
    optimizer = AdamW(network, _LEARNING_RATE, weight_decay=_WEIGHT_DECAY, fused=True)
    for step, batch in enumerate(batches, 1):
        progress = step / (len(batches) + 1)
        # Linear warmup over the first tenth of the steps, then linear decay to 0.
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(10 * progress, (1 - progress) / 0.9)
        batch_labels = labels.select_rows(batch)
        columns, sample_weights = _sample_candidates(prior_logits[batch], batch_labels, generator)
        batch_labels = batch_labels._replace(
            is_valid=batch_labels.is_valid.gather(1, columns),
            hits=batch_labels.hits.gather(1, columns),
        )
        flat_indices = columns + prior_logits.shape[1] * batch[:, None]
        batch_inputs = embedding(flat_indices, inputs.flatten(0, 1))
        logits = prior_logits.take(flat_indices) + _apply_network(network, batch_inputs)
        if progress < _SOFTMAX_FRACTION:
            objective = _compute_log_likelihood(logits, batch_labels, sample_weights)
        else:
            objective = 10 * SmoothNdcg(batch_labels, sample_weights)(logits, _NDCG_TEMPERATURE)
        optimizer.zero_grad()
        (-objective).backward()
        optimizer.step()
    return [tensor.detach() for tensor in network]


def has_enough_users(labels: LabeledCandidates) -> bool:
    """Return whether every fold has enough distinct users for `fit_reranker`."""
    fold_sizes = (labels.users.unique() % _FOLD_COUNT).bincount(minlength=_FOLD_COUNT)
    return bool(fold_sizes.min() >= _MIN_USER_COUNT // _FOLD_COUNT)


def fit_reranker(
    features: Tensor, labels: LabeledCandidates, seed: int, newest_row_count: int = 0
) -> tuple[MlpReranker, NdcgGain]:
    """Train the reranker, and measure its gain by cross-validation over users.

    Args:
        features: Shape (users, candidates, features). It is overwritten, to save memory.
        labels: The labels of the candidates.
        seed: The seed of the first network.
        newest_row_count: The number of leading rows that belong to the newest temporal holdout.
            A network can memorize the trends that the users of one holdout have in common, so
            selection also requires a gain on these rows from a network trained without them.
    """
    stride = math.ceil(len(features) / _WHITENING_USER_COUNT)
    reranker = _fit_normalization(features[::stride][labels.is_valid[::stride]])
    prior_logits, penalties = _compute_prior(features)
    baseline_ndcg = labels.compute_ndcg(features[..., _RANK_FEATURE])
    for batch in features.split(_USERS_PER_BATCH):
        batch.copy_(reranker.normalize_features(batch))
    logits = torch.empty_like(prior_logits)

    def train_and_score(network_index: int, is_held_out: Tensor) -> Network:
        """Train a network on the other rows, and write the held-out rows of `logits`."""
        train_rows = (~is_held_out).nonzero()[:, 0]
        network = _train_network(features, prior_logits, labels, train_rows, seed + network_index)
        for rows in is_held_out.nonzero()[:, 0].split(_USERS_PER_BATCH):
            logits[rows] = (
                prior_logits[rows] - penalties[rows] + _apply_network(network, features[rows])
            )
        return network

    trained_networks = map_in_threads(
        lambda fold: train_and_score(fold, labels.users % _FOLD_COUNT == fold),
        range(_FOLD_COUNT),
        features.device,
        warm_up=False,
    )
    reranker.networks.extend(track_progress(trained_networks, "AutoPSGE reranker", _FOLD_COUNT))
    gain = NdcgGain.from_ndcg(labels, baseline_ndcg, labels.compute_ndcg(logits))
    if gain.is_selected and 0 < newest_row_count < len(features):
        is_newest = torch.arange(len(features), device=features.device) < newest_row_count
        train_and_score(_FOLD_COUNT, is_newest)
        temporal_gain = NdcgGain.from_ndcg(
            labels.select_rows(is_newest),
            baseline_ndcg[is_newest],
            labels.compute_ndcg(logits)[is_newest],
        )
        gain = gain if temporal_gain.relative_gain > 0 else temporal_gain
    return reranker, gain
