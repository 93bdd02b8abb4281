"""The accelerated builtin models produce the results of unpatched RecBole."""

import numpy as np
import pandas as pd
import pytest
import torch

from recbole_spectral import Recommender, evaluate, run
from tests.datasets import generate_pairs, write_dataset
from tests.processes import run_in_unpatched_recbole

PAIRS = generate_pairs(90, 60, 5)
ROWS_WITH_REPEATS = PAIRS + PAIRS[::9]
ITEM_BASED_OPTIONS = {"EASE": {"reg_weight": 7.0}, "ItemKNN": {"k": 6, "shrink": 0.5}}
CASES = [
    *ITEM_BASED_OPTIONS.items(),
    ("ItemKNN", {"k": 100}),
    ("BPR", {}),
    ("LightGCN", {}),
    *(("SGL", {"type": augmentation}) for augmentation in ("ED", "ND", "RW")),
    ("NGCF", {"hidden_size_list": [6, 5]}),
    ("NGCF", {"node_dropout": 0.2}),
    *(("GCMC", {"accum": accum, "gcn_output_dim": 12}) for accum in ("stack", "sum")),
    ("MultiVAE", {"mlp_hidden_size": [9], "total_anneal_steps": 3}),
]
COMPUTE_OUTPUTS = """
import torch
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.utils import get_model, get_trainer, init_seed

result = []
for name, options in CASES:
    config = Config(name, config_dict=options | SETTINGS | {"train_batch_size": 64})
    init_seed(1, True)
    train, valid, test = data_preparation(config, create_dataset(config))
    model = get_model(name)(config, train.dataset).train()
    trainer = get_trainer(config["MODEL_TYPE"], name)(config, model)
    loss = model.calculate_loss(next(iter(train)))
    loss.backward()
    outputs = [loss, *(weight.grad for weight in model.parameters() if weight.grad is not None)]
    trainer._train_epoch(train, 0)
    with torch.no_grad():
        outputs.append(model.eval().full_sort_predict(test.user_df[:40]).flatten())
        outputs.append(model.predict(test.dataset[:30]))
    metrics = trainer.evaluate(test, load_best_model=False)
    result.append([[output.tolist() for output in outputs], float(metrics["gauc"])])
"""


def test_loss_gradients_scores_and_gauc_match_unpatched_recbole():
    settings = write_dataset(PAIRS[::2] + PAIRS[::18], PAIRS[1::4], PAIRS[3::4])
    settings |= {"metrics": ["GAUC"], "valid_metric": "GAUC"}
    code = f"CASES = {CASES}\nSETTINGS = {settings}\n{COMPUTE_OUTPUTS}"
    expected_results = run_in_unpatched_recbole(code)
    namespace = {}

    exec(code, namespace)

    results = zip(CASES, namespace["result"], expected_results, strict=True)
    for case, (outputs, gauc), (expected_outputs, expected_gauc) in results:
        for output, expected in zip(outputs, expected_outputs, strict=True):
            tolerance = 2e-4 * np.abs(expected).max()
            np.testing.assert_allclose(output, expected, atol=tolerance, err_msg=str(case))
        assert gauc == pytest.approx(expected_gauc, abs=3e-4), case


@pytest.mark.parametrize("name", ITEM_BASED_OPTIONS)
def test_item_based_checkpoint_loads_in_both_implementations_and_is_servable(name):
    options = ITEM_BASED_OPTIONS[name]
    settings = write_dataset(ROWS_WITH_REPEATS) | options

    fast = run(name, **settings)
    builtin = run(name, fast_baselines=False, **settings)

    assert fast.test_result == pytest.approx(builtin.test_result, abs=2e-3)
    assert "pred_mat" not in torch.load(fast.checkpoint, weights_only=True)["other_parameter"]
    assert evaluate(builtin.checkpoint, fast_baselines=True).test_result == fast.test_result
    assert evaluate(fast.checkpoint, fast_baselines=False).test_result == builtin.test_result
    recommender = Recommender.load(fast.checkpoint)
    frame = build_training_frame(recommender)
    assert_serves_requests(recommender, frame)
    assert_update_matches_full_fit(frame, name, options)


def build_training_frame(recommender):
    interactions = recommender.model.interactions
    users = recommender.snapshot.users.get_raw_ids(interactions.users)
    items = recommender.snapshot.items.get_raw_ids(interactions.items)
    return pd.DataFrame({"user": users, "item": items})


def assert_serves_requests(recommender, training_frame):
    expected = recommender.recommend("u0", 3, exclude_known=["train"])
    history = training_frame[training_frame["user"] == "u0"]
    pd.testing.assert_frame_equal(recommender.recommend_for(history, 3), expected)
    _, item, _, score = expected.iloc[0]
    assert recommender.explain("u0", item)["contribution"].sum() == pytest.approx(score, rel=1e-5)
    assert len(recommender.similar_items(item, 3)) == 3


def assert_update_matches_full_fit(frame, name, options):
    Recommender.fit(frame[:-5], name, **options).update(frame[-5:]).save("updated.pth")
    expected = Recommender.fit(frame, name, **options).recommend("u0")
    pd.testing.assert_frame_equal(Recommender.load("updated.pth").recommend("u0"), expected)
