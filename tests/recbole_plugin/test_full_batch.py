"""Full-batch training under RecBole's trainer: early stopping, refit, calibration and resuming."""

import itertools
import logging
import re
import shutil

import pytest
import torch
from recbole.quick_start import run_recbole

from recbole_spectral import Recommender, SpectralError, evaluate, run
from recbole_spectral.math.rowwise_adam import RowwiseAdam
from recbole_spectral.recbole_plugin.training import full_batch
from recbole_spectral.recbole_plugin.training.trainers import AdjNormTrainer
from recbole_spectral.training.early_stopping import EarlyStopping
from recbole_spectral.training.full_batch import MAX_EPOCHS
from tests.datasets import generate_pairs, write_dataset
from tests.model_helpers import build_model, compute_all_scores, fit_trainer
from tests.project_files import PROJECT_ROOT

MODEL = "AdjNormLightGCN"
FULL_BATCH = {"train_mode": "full_batch"}
FEW_STAGES = {"eval_step": 32, "stopping_step": 0}
RANDOM_MODELS = {
    "LightGCN": {"model": MODEL},
    "SGL": {"model": "AdjNormSGL"},
    "DegDrop": {"model": MODEL, "debias": "degdrop"},
    "MACR": {"model": MODEL, "debias": "macr"},
}


@pytest.fixture
def settings(toy_settings):
    return toy_settings | {"model": MODEL, "embedding_size": 4, "n_layers": 1}


def assert_same_weights(result, expected_result):
    weights, expected = (
        torch.load(path)["state_dict"] for path in (result.checkpoint, expected_result.checkpoint)
    )
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def run_until_step(step, **settings):
    """Start a run, and interrupt it in the optimizer step with the index `step`."""
    steps = itertools.count()
    take_step = RowwiseAdam.step

    def step_or_interrupt(*args):
        if next(steps) == step:
            raise KeyboardInterrupt
        take_step(*args)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(RowwiseAdam, "step", step_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            run(**settings)


def test_entry_points_agree(settings):
    settings |= FEW_STAGES
    result = run(**settings)

    recbole_result = run_recbole(MODEL, "toy", config_dict=settings)
    evaluation = evaluate(result.checkpoint)

    assert result.train_mode == evaluation.train_mode == "full_batch"
    assert recbole_result["test_result"].items() <= result.test_result.items()
    assert evaluation.test_result == result.test_result
    assert evaluation.best_valid_result == result.best_valid_result


def test_training_keys_of_config_file_do_not_change_evaluated_mode(settings, tmp_path):
    checkpoint = run(**settings, **FEW_STAGES).checkpoint
    (tmp_path / "shared.yaml").write_text("epochs: 5")

    assert evaluate(checkpoint, "shared.yaml").train_mode == "full_batch"


def test_early_stopping_saves_best_stage(settings):
    config, loaders, model = build_model(**settings)
    trainer = AdjNormTrainer(config, model)
    scores = {}

    best_score, _ = trainer.fit(loaders.train, loaders.valid, callback_fn=scores.__setitem__)

    assert max(scores) < MAX_EPOCHS - 1
    assert best_score == max(scores.values()) == scores[trainer.best_epoch]
    assert trainer.evaluate(loaders.valid)["mrr@10"] == best_score


def test_refit_trains_for_best_epoch_count(settings):
    result = run(**settings, **FEW_STAGES, refit=True)

    assert result.refitted
    assert Recommender.load(result.checkpoint).model.epoch_counts == [result.best_epoch + 1]


def test_refit_without_validation_selects_epochs_on_holdout(settings):
    result = run(**settings, refit=True, eval_step=0)

    recommender = Recommender.load(result.checkpoint)
    splits = recommender.snapshot.splits
    assert (result.refitted, result.best_epoch, result.train_mode) == (True, None, "full_batch")
    assert len(recommender.model.interactions) == len(splits["train"]) + len(splits["valid"])
    assert 0 < recommender.model.epoch_counts[0] < MAX_EPOCHS


@pytest.mark.parametrize("keys", [{}, {"refit": True, "eval_step": 0}], ids=["valid", "holdout"])
def test_calibration_is_saved(settings, keys):
    result = run(**settings, **keys, **FULL_BATCH, epochs=10, debias="pc", novelty_cost=0.1)

    evaluation = evaluate(result.checkpoint)

    assert result.chosen["debias_strength"] is not None
    assert result.novelty["expected_cost"] <= 0.1
    assert evaluation.chosen == result.chosen
    assert evaluation.test_result == result.test_result


def test_zero_epochs_save_initial_weights(settings):
    assert_same_weights(run(**settings, **FULL_BATCH, epochs=0), run(**settings, epochs=0))


def test_holdout_does_not_depend_on_valid_or_test_rows():
    pairs = generate_pairs()
    train = [pair for index, pair in enumerate(pairs) if index % 7]
    others = pairs[::7]
    results = []
    for valid, test in ((others[:60], others[60:]), (others[90:], others[:20])):
        settings = write_dataset(train, valid, test)
        results.append(run(MODEL, embedding_size=4, eval_step=0, **settings))

    assert_same_weights(*results)


@pytest.mark.parametrize("keys", RANDOM_MODELS.values(), ids=RANDOM_MODELS)
def test_run_resumes_exactly_within_stage(settings, monkeypatch, caplog, keys):
    final_scores = []  # The checkpoint has only the best stage, which can precede the interruption.
    validate = AdjNormTrainer._valid_epoch

    def record_and_validate(trainer, *args, **kwargs):
        if 10 in trainer.train_loss_dict:
            final_scores.append(compute_all_scores(trainer.model))
        return validate(trainer, *args, **kwargs)

    monkeypatch.setattr(AdjNormTrainer, "_valid_epoch", record_and_validate)
    settings |= keys | FULL_BATCH | {"epochs": 11, "eval_step": 4}
    expected = run(**settings, checkpoint_dir="uninterrupted")
    run_until_step(6, **settings)
    caplog.set_level(logging.INFO)

    result = run(**settings, resume=True)

    assert "from epoch 4" in caplog.text
    assert torch.equal(*final_scores)
    assert_same_weights(result, expected)
    assert (result.best_epoch, result.test_result) == (expected.best_epoch, expected.test_result)


@pytest.mark.parametrize("keys", RANDOM_MODELS.values(), ids=RANDOM_MODELS)
def test_resumed_run_extends_epochs_exactly(settings, keys):
    settings |= keys | FULL_BATCH | {"eval_step": 0}
    checkpoint = run(**settings, epochs=7).checkpoint

    result = run(resume=checkpoint, epochs=12)

    assert_same_weights(result, run(**settings, epochs=12))


def test_default_run_resumes_exactly(settings, caplog):
    expected = run(**settings, checkpoint_dir="uninterrupted")
    run_until_step(expected.best_epoch, **settings)
    caplog.set_level(logging.INFO)

    result = run(**settings, resume=True)

    assert re.search("from epoch [1-9]", caplog.text)
    assert_same_weights(result, expected)


def test_stopped_run_does_not_resume_training(settings, monkeypatch):
    class StopsAtFirstStage(EarlyStopping):
        def update(self, epoch_count, score):
            is_best = super().update(epoch_count, score)
            self.failure_count = self.max_failures + 1
            return is_best

    monkeypatch.setattr(full_batch, "EarlyStopping", StopsAtFirstStage)
    checkpoint = fit_trainer(**settings)[0].saved_model_file
    monkeypatch.delattr(RowwiseAdam, "step")

    assert run(resume=checkpoint).train_mode == "full_batch"


def test_resume_skips_checkpoint_with_other_learning_rate(settings):
    checkpoint = run(**settings, **FULL_BATCH, epochs=1).checkpoint

    result = run(**settings, epochs=1, learning_rate=0.001, resume=True)

    assert result.checkpoint != checkpoint
    assert result.train_mode == "mini_batch"


def test_resume_rejects_other_mode(settings):
    checkpoint = run(**settings, **FULL_BATCH, epochs=1).checkpoint

    with pytest.raises(SpectralError, match="checkpoint's train_mode is full_batch"):
        run(resume=checkpoint, train_mode="mini_batch")


@pytest.mark.parametrize(
    ("directory", "data_path"), [("format-1", "."), ("format-2", "dataset")], ids=["1", "2"]
)
def test_old_format_resumes_as_mini_batch(directory, data_path):
    fixtures = PROJECT_ROOT / "tests/fixtures" / directory
    path = shutil.copy(fixtures / "AdjNormSGL.pth", ".")

    result = run(resume=path, data_path=fixtures / data_path, epochs=4, checkpoint_dir="saved")

    assert result.train_mode == "mini_batch"


def test_high_learning_rate_is_lowered(settings, caplog):
    trainer, _ = fit_trainer(**settings, **FULL_BATCH, epochs=20, learning_rate=1e4)

    assert "repeated with" in caplog.text
    assert min(trainer.train_loss_dict.values()) < 0.65  # The initial loss is log(2) = 0.69.


def inject_nan_gradients(monkeypatch, nan_steps):
    """Make the gradients NaN in the optimizer steps with these indices, and thus the next loss."""
    steps = itertools.count()
    step = RowwiseAdam.step

    def corrupt_and_step(optimizer, learning_rates):
        if next(steps) in nan_steps:
            optimizer._parameters[0].grad.fill_(torch.nan)
        step(optimizer, learning_rates)

    monkeypatch.setattr(RowwiseAdam, "step", corrupt_and_step)


@pytest.mark.parametrize("step", [5, 7, 11], ids=["within_stage", "end_of_stage", "last"])
def test_single_nan_step_is_recovered(settings, monkeypatch, caplog, step):
    inject_nan_gradients(monkeypatch, [step])
    caplog.set_level(logging.INFO)

    trainer, _ = fit_trainer(**settings, **FULL_BATCH, epochs=12, eval_step=4)

    assert "repeated with" in caplog.text
    assert all(weights.isfinite().all() for weights in trainer.model.parameters())


def test_persistent_nan_loss_raises(settings, monkeypatch):
    inject_nan_gradients(monkeypatch, range(6, 10**6))

    with pytest.raises(SpectralError, match="diverged"):
        run(**settings)
