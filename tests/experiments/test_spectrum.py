"""`spectrum` against dense eigendecompositions."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from recbole_spectral import Recommender, SpectralError, run, spectrum
from tests import reference
from tests.datasets import generate_pairs
from tests.model_helpers import build_model, fit_trainer
from tests.processes import to_flags


def test_command_writes_eigenvalues_and_filters(toy_settings, run_cli):
    _, loaders, _ = build_model("MostPop", **toy_settings)
    adjacency = reference.compute_adjacency(reference.to_dense_matrix(loaders.train.dataset), 0.5)
    expected = np.linalg.eigvalsh(adjacency)[::-1][:50]

    status, stdout, _ = run_cli("spectrum", "--depth", "2", *to_flags(toy_settings))

    assert status == 0
    assert "1.0000" in stdout
    table = pd.read_csv("spectrum/spectrum.csv")
    assert list(table) == ["k", "singular_value", "filter_1", "filter_2"]
    np.testing.assert_allclose(table["singular_value"], expected, atol=1e-5)
    np.testing.assert_allclose(table["filter_2"], (1 + expected + expected**2) / 3, atol=1e-5)
    assert Path("spectrum/spectrum.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("model", "settings", "depth_by_column"),
    [
        ("AdjNormLightGCN", {"r": 0.5, "n_layers": 2}, {"share": 2, "share_at_layer_0": 0}),
        ("LightGCN", {"n_layers": 2}, {"share": 2, "share_at_layer_0": 0}),
        ("BPR", {}, {"share": 0}),
    ],
    ids=["AdjNormLightGCN", "LightGCN", "BPR"],
)
def test_energy_fractions_match_dense_eigenvectors(
    cold_start_settings, model, settings, depth_by_column
):
    trainer, loaders = fit_trainer(model, epochs=2, **settings, **cold_start_settings)
    trainer.evaluate(loaders.test)  # Restores the best epoch, which is in the checkpoint.
    adjacency = reference.compute_adjacency(reference.to_dense_matrix(loaders.train.dataset), 0.5)
    weights = torch.cat([trainer.model.user_embedding.weight, trainer.model.item_embedding.weight])
    weights = weights.detach().double() * adjacency.any(1, keepdim=True)
    eigenvectors = torch.linalg.eigh(adjacency).eigenvectors.flip(1)[:, :9]

    table = spectrum(checkpoint=trainer.saved_model_file, rank=9, trust_pickle=True, out="out")

    for column, depth in depth_by_column.items():
        embeddings = reference.compute_embeddings(weights, [adjacency] * depth)
        energies = (eigenvectors.T @ embeddings).square().sum(1)
        expected = energies.cumsum(0) / embeddings.square().sum()
        np.testing.assert_allclose(table[column], expected, atol=1e-5)
    assert table["share_by_chance"][8] == 9 / 110  # 60 users and 50 items have edges.


def test_model_fitted_on_frame_needs_no_dataset():
    frame = pd.DataFrame(generate_pairs(), columns=["user", "item"])
    Recommender.fit(frame, "PureSVD", rank=4).save("model.pth")

    assert spectrum(checkpoint="model.pth")["share"].between(0, 1).all()


def test_model_without_embeddings_is_rejected(toy_settings):
    checkpoint = run("GFCF", rank=4, **toy_settings).checkpoint

    with pytest.raises(SpectralError, match="GFCF has no user and item embeddings"):
        spectrum(checkpoint=checkpoint)


def test_zero_rank_is_rejected(toy_settings):
    with pytest.raises(SpectralError, match="rank must be at least 1, got 0"):
        spectrum(rank=0, **toy_settings)


def test_dataset_or_checkpoint_is_required():
    with pytest.raises(SpectralError, match="dataset"):
        spectrum()
