"""Build, fit and score models on a test dataset."""

import torch
from recbole.data.interaction import Interaction

from recbole_spectral.config.registry import Origin, list_specs
from recbole_spectral.recbole_plugin.config.building import build_config
from recbole_spectral.recbole_plugin.data.preparation import load_data
from recbole_spectral.recbole_plugin.training.model_building import create_model
from recbole_spectral.recbole_plugin.training.trainers import get_trainer_class
from tests.datasets import write_item_features

BUNDLED_MODELS = {spec.name: spec.model_class for spec in list_specs(Origin.BUNDLED)}
BASELINES = ("MostPop", "PersonalFrequency", "ContentCosine")
COLLABORATIVE_MODELS = [name for name in BUNDLED_MODELS if name not in BASELINES]


def get_small_settings(model):
    """Return settings with which the bundled model of this name fits the toy dataset quickly."""
    if model.startswith("AdjNorm"):
        return {"epochs": 2, "embedding_size": 8, "train_batch_size": 256, "learning_rate": 0.02}
    if model == "ContentCosine":
        return {"item_features": write_item_features()}
    return {} if model in ("MostPop", "PersonalFrequency") else {"rank": 5}


def build_model(model, **settings):
    """Return the config, the data loaders and the unfitted model."""
    config = build_config({"model": model, **settings})
    loaders = load_data(config)
    return config, loaders, create_model(config, loaders.splits)


def fit_trainer(model, **settings):
    """Fit the model as `run` does, and return its trainer and the data loaders."""
    config, loaders, module = build_model(model, **settings)
    trainer = get_trainer_class(config)(config, module)
    trainer.fit(loaders.train, loaders.valid)
    return trainer, loaders


def compute_all_scores(model):
    """Return the scores of shape (n_users, n_items), with or without RecBole's interface."""
    users = torch.arange(model.n_users, device=model.device)
    if not hasattr(model, "USER_ID"):
        return model.create_user_scorer(users).compute_scores(slice(None))
    scores = model.eval().full_sort_predict(Interaction({model.USER_ID: users}))
    return scores.view(model.n_users, -1).detach()


def sample_triples(model, size):
    """Return a random training batch that includes the last user and the last item."""
    generator = torch.Generator().manual_seed(size)
    users = torch.randint(1, model.n_users, (size,), generator=generator)
    items = torch.randint(1, model.n_items, (2, size), generator=generator)
    # In `cold_start_settings`, the last user and the last item have no training rows.
    users[0] = model.n_users - 1
    items[1, 0] = model.n_items - 1
    return Interaction({"user_id": users, "item_id": items[0], "neg_item_id": items[1]})


def get_edge_matrix(graph):
    """Return the nonzero pattern of `graph.blocks[0]`, as a dense 0/1 matrix."""
    return (graph.blocks[0].scipy_matrix.toarray() != 0).astype(float)
