"""A subclass's overridden methods are called, or an error names them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from recbole.model import general_recommender
from recbole.utils import InputType
from torch.nn.functional import binary_cross_entropy_with_logits, normalize

from recbole_spectral import Recommender, SpectralError, models, run
from recbole_spectral.recbole_plugin.training.trainers import get_trainer_class
from tests.datasets import INTER_HEADER, generate_pairs, write_dataset
from tests.model_helpers import (
    BUNDLED_MODELS,
    build_model,
    compute_all_scores,
    fit_trainer,
    get_small_settings,
)

FRAME = pd.DataFrame(generate_pairs(), columns=["user", "item"])
GRAPH_OPTIONS = get_small_settings("AdjNorm")


def fit_weights(model_class, **options):
    model = Recommender.fit(FRAME, model_class, **GRAPH_OPTIONS, **options).model
    return torch.cat([model.user_embedding.weight, model.item_embedding.weight])


class WithoutPropagation(models.AdjNormLightGCN):
    def forward(self):
        return self.user_embedding.weight, self.item_embedding.weight


def test_fit_trains_through_forward():
    expected = fit_weights("AdjNormLightGCN", n_layers=0)

    torch.testing.assert_close(fit_weights(WithoutPropagation), expected)


def test_run_trains_through_forward(toy_settings):
    expected = fit_trainer("AdjNormLightGCN", n_layers=0, **toy_settings, **GRAPH_OPTIONS)[0].model

    model = fit_trainer(WithoutPropagation, **toy_settings, **GRAPH_OPTIONS)[0].model

    torch.testing.assert_close(compute_all_scores(model), compute_all_scores(expected))


@pytest.mark.parametrize(("name", "debias"), [("AdjNormLRGCCF", "macr"), ("AdjNormSGL", "degdrop")])
def test_delegating_forward_trains_like_base_class(name, debias):
    training_calls = []

    class Delegating(BUNDLED_MODELS[name]):
        def forward(self):
            training_calls.append(self.training)
            return super().forward()

    weights = fit_weights(Delegating, debias=debias)

    assert any(training_calls)
    torch.testing.assert_close(weights, fit_weights(name, debias=debias), atol=1e-4, rtol=0)


def write_rated_dataset():
    """Write a dataset whose values follow from the IDs, and return its settings.

    User uN has the age N, item iM has the price M, and their rating is 100 * N + M.
    """
    rows = [(user, item, int(user[1:]) * 100 + int(item[1:])) for user, item in generate_pairs()]
    settings = write_dataset(rows, header=f"{INTER_HEADER}\trating:float")
    for entity, feature in (("user", "age"), ("item", "price")):
        lines = [f"{entity[0]}{number}\t{number}\n" for number in range(60)]
        text = f"{entity}_id:token\t{feature}:float\n{''.join(lines)}"
        Path(f"dataset/toy/toy.{entity}").write_text(text)
    return settings | {"load_col": None, "train_neg_sample_args.sample_num": 2, **GRAPH_OPTIONS}


@pytest.mark.parametrize("batch_type", [InputType.PAIRWISE, InputType.POINTWISE])
def test_custom_loss_gets_batches_of_recbole_lightgcn(batch_type):
    settings = write_rated_dataset()
    batches = []

    class Recording(models.AdjNormLightGCN):
        input_type = batch_type

        def calculate_loss(self, interaction):
            batches.append(interaction)
            return self.user_embedding.weight.sum()

    class Reference(general_recommender.LightGCN):
        input_type = batch_type

    dataset = fit_trainer(Recording, **settings)[1].train.dataset
    expected = next(iter(build_model(Reference, **settings)[1].train))

    batch = batches[0]
    assert {name: (column.shape, column.dtype) for name, column in batch.interaction.items()} == {
        name: (column.shape, column.dtype) for name, column in expected.interaction.items()
    }
    is_positive = slice(None)
    if batch_type == InputType.POINTWISE:
        assert torch.equal(batch["label"], expected["label"])
        is_positive = batch["label"] == 1
    items = dataset.id2token("item_id", batch["item_id"].numpy())
    assert batch["price"].tolist() == [int(item[1:]) for item in items]
    ratings = 100 * batch["age"] + batch["price"]
    assert torch.equal(batch["rating"][is_positive], ratings[is_positive])


def test_delegating_loss_trains_like_base_class():
    class Delegating(general_recommender.AdjNormLightGCN):
        def calculate_loss(self, interaction):
            return super().calculate_loss(interaction)

    settings = write_rated_dataset()
    expected = fit_trainer("AdjNormLightGCN", **settings)[0].model

    assert torch.equal(
        compute_all_scores(fit_trainer(Delegating, **settings)[0].model),
        compute_all_scores(expected),
    )


def test_predict_is_differentiable_in_custom_loss(toy_settings):
    class Pointwise(models.AdjNormLightGCN):
        input_type = InputType.POINTWISE

        def calculate_loss(self, interaction):
            return binary_cross_entropy_with_logits(self.predict(interaction), interaction["label"])

    config, loaders, model = build_model(Pointwise, **toy_settings, **GRAPH_OPTIONS)
    trainer = get_trainer_class(config)(config, model)

    trainer.fit(loaders.train, saved=False)

    assert trainer.train_loss_dict[1] < trainer.train_loss_dict[0]


def test_dynamic_sampling_calls_predict(toy_settings):
    class PrefersHighIds(models.AdjNormLightGCN):
        def predict(self, interaction):
            return interaction["item_id"].float()

    sampling = {"train_neg_sample_args": {"dynamic": True, "candidate_num": 200}}
    _, loaders, model = build_model(PrefersHighIds, **toy_settings, **sampling)
    loaders.train.get_model(model)

    batch = next(iter(loaders.train))

    assert batch["neg_item_id"].median() == model.n_items - 1


def test_pc_strength_is_chosen_on_full_sort_predict(toy_settings):
    class IgnoresStrength(models.AdjNormLightGCN):
        def full_sort_predict(self, interaction):
            users, items = self.get_factors()
            return (users[interaction["user_id"]] @ items.T).view(-1)

    model = fit_trainer(IgnoresStrength, debias="pc", **toy_settings, **GRAPH_OPTIONS)[0].model

    assert (
        model.fit_state.debias_strength == 4
    )  # the largest candidate, as none changes the accuracy


class Weighted(models.PSGE):
    def compute_factors(self):
        users, items = super().compute_factors()
        return users * self.singular_values**4, items


class Normalized(models.PSGE):
    def compute_factors(self):
        users, items = super().compute_factors()
        return normalize(users), items


@pytest.mark.parametrize("model_class", [Weighted, Normalized])
def test_fold_in_calls_compute_factors(model_class):
    model = Recommender.fit(FRAME, model_class, rank=5).model

    scores = model.create_history_scorer(model.history).compute_scores(slice(None))

    torch.testing.assert_close(scores, compute_all_scores(model))


def test_fold_in_supports_most_pop_subclass():
    class Doubled(models.MostPop):
        def compute_factors(self):
            users, items = super().compute_factors()
            return 2 * users, items

    model = Recommender.fit(FRAME, Doubled).model

    assert model.fold_in(model.history[[1]]).tolist() == [[2]]


def test_fold_in_rejects_transformed_fitted_histories():
    class Scaled(models.PSGE):
        def compute_factors(self):
            return self.embed_histories(2 * self.history), self.item_vectors

    model = Recommender.fit(FRAME, Scaled, rank=5).model

    with pytest.raises(SpectralError, match="override embed_histories"):
        model.fold_in(model.history[[1]])


def test_explanation_calls_compute_factors():
    model = Recommender.fit(FRAME, Weighted, rank=5).model

    contributions = model.compute_contributions(model.history[[1]].indices, 7)

    torch.testing.assert_close(contributions.sum(), compute_all_scores(model)[1, 7])


def test_explanation_rejects_nonlinear_compute_factors():
    model = Recommender.fit(FRAME, Normalized, rank=5).model

    with pytest.raises(SpectralError, match="Normalized cannot explain"):
        model.compute_contributions(model.history[[1]].indices, 7)


def test_fold_in_calls_forward():
    class Negated(models.AdjNormLightGCN):
        def forward(self):
            users, items = super().forward()
            return -users, items

    base, negated = (
        Recommender.fit(FRAME, model_class, epochs=0).model
        for model_class in (models.AdjNormLightGCN, Negated)
    )

    torch.testing.assert_close(negated.fold_in(base.history), -base.fold_in(base.history))


@pytest.mark.parametrize("history_count", [1, 60, 61])
def test_fold_in_rejects_forward_of_fitted_users(history_count):
    model = Recommender.fit(FRAME, WithoutPropagation, epochs=0).model

    with pytest.raises(SpectralError, match="override embed_histories"):
        model.fold_in(model.history[np.arange(history_count)])


def test_predict_calls_create_user_scorer(toy_settings):
    class Negated(models.PSGE):
        def create_user_scorer(self, users):
            scorer = super().create_user_scorer(users)
            return scorer._replace(compute_scores=lambda rows: -scorer.compute_scores(rows))

    base, negated = (build_model(model, rank=5, **toy_settings)[2] for model in ("PSGE", Negated))

    torch.testing.assert_close(compute_all_scores(negated), -compute_all_scores(base))


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("AdjNormLightGCN", "calculate_loss"),
        ("PSGE", "calculate_loss"),
        ("PSGE", "full_sort_predict"),
        ("GFCF", "compute_factors"),
        ("AutoPSGE", "embed_histories"),
    ],
)
def test_fit_rejects_unused_override(name, method):
    model_class = type("Custom", (BUNDLED_MODELS[name],), {method: lambda *args: None})

    with pytest.raises(SpectralError, match=f"Custom overrides {method}"):
        Recommender.fit(FRAME, model_class, **get_small_settings(name))


@pytest.mark.parametrize(
    ("base", "attributes", "settings", "message"),
    [
        (models.MostPop, {"calculate_loss": lambda *args: None}, {}, "overrides calculate_loss"),
        (models.AdjNormLightGCN, {"input_type": InputType.POINTWISE}, {}, "input_type POINTWISE"),
        (
            general_recommender.PSGE,
            {"solve": lambda self: models.PSGE.solve(self)},
            {"rank": 5, "novelty_cost": 0.02, "eval_args": {"split": {"RS": [9, 0, 1]}}},
            "cannot be fitted on a holdout",
        ),
    ],
    ids=["closed_form_loss", "pointwise_input", "solve_of_wrapped_class"],
)
def test_run_rejects_unsupported_override(toy_settings, base, attributes, settings, message):
    with pytest.raises(SpectralError, match=message):
        run(type("Custom", (base,), attributes), **toy_settings, **settings)


def test_loss_uses_objective_of_subclass():
    class Custom(models.AdjNormLightGCN):
        def compute_objective(self, batch):
            users, items = batch.embeddings
            return (users[batch.positives.user_rows] * items[batch.positives.item_rows]).sum()

    model = Recommender.fit(FRAME, Custom, epochs=0, reg_weight=0).model
    users, positives, negatives = torch.tensor([[1, 2], [3, 4], [5, 6]])
    user_vectors, item_vectors = model.get_factors()

    expected = (user_vectors[users] * item_vectors[positives]).sum()
    torch.testing.assert_close(model.loss(users, positives, negatives), expected)


def test_checkpoint_restores_mapped_and_added_keys():
    class Extended(models.PSGE):
        checkpoint_attributes = models.PSGE.checkpoint_attributes | {"old_name": "new_name"}

        def build(self):
            super().build()
            self.other_parameter_name += ["old_name", "added"]

        def solve(self):
            super().solve()
            self.new_name = 1
            self.added = 2

    Recommender.fit(FRAME, Extended, rank=5).save("model.pth")
    model = Recommender.load("model.pth", model=Extended).model

    assert torch.load("model.pth", weights_only=True)["other_parameter"]["old_name"] == 1
    assert (model.new_name, model.added) == (1, 2)
