"""RecBole 1.2.0, which pip installs, produces the results of 1.2.1 or a clear error."""

import json
import sys
from pathlib import Path

import pytest

from tests.datasets import INTER_HEADER, generate_pairs, write_dataset
from tests.processes import run_forked_python

RECBOLE_1_2_0 = Path(sys.prefix, "recbole-1.2.0")
SAMPLED = {"eval_args.mode": "uni5", "dims_dnn": [8]}
CASES = [
    ("PSGE", {"rank": 4}),
    ("ItemKNN", {}),
    ("NGCF", {"message_dropout": 0.5, "epochs": 2}),
    ("NGCF", {"message_dropout": 0.5, "epochs": 2, "fast_baselines": False}),
    ("GRU4RecKG", {"dropout_prob": 0.5, "config_files": "knowledge.yaml"}),
    ("DiffRec", SAMPLED),
    ("LDiffRec", SAMPLED),
]
UNSUPPORTED_CASES = [
    ("FEARec", {}),
    ("AsymKNN", {}),
    ("ItemKNN", {"knn_method": "user"}),
    ("PSGE", {"eval_args.split.TS": [8, 1, 1]}),
]
RUN_CASES = """
from recbole_spectral import SpectralError, run
from recbole_spectral.recbole_plugin.config.building import build_config

results = [build_config(settings | {"model": "S3Rec"})["aap_weight"]]
for model, overrides in cases:
    try:
        results.append(run(model, **settings | overrides).test_result)
    except SpectralError as error:
        results.append(str(error))
"""


def write_knowledge_graph():
    files = {
        "kg": ["head_id\trelation_id\ttail_id", *(f"e{n}\tr\te{(n + 1) % 50}" for n in range(50))],
        "link": ["item_id\tentity_id", *(f"i{n}\te{n}" for n in range(50))],
        "ent": ["ent_id:token\tent_emb:float_seq", *(f"e{n}\t{n / 50} 1" for n in range(50))],
    }
    for suffix, lines in files.items():
        Path(f"dataset/toy/toy.{suffix}").write_text("\n".join(lines))
    settings = {
        "load_col": dict.fromkeys(["inter", *files], "*"),
        "additional_feat_suffix": ["ent"],
        "alias_of_entity_id": ["ent_id"],
        "preload_weight": {"ent_id": "ent_emb"},
        "eval_args": {"order": "TO"},
        "embedding_size": 2,
        "MAX_ITEM_LIST_LENGTH": 5,
    }
    Path("knowledge.yaml").write_text(json.dumps(settings))


@pytest.mark.skipif(not RECBOLE_1_2_0.is_dir(), reason="`make test` installs RecBole 1.2.0")
def test_recbole_1_2_0_matches_1_2_1_or_rejects():
    rows = [(*pair, index) for index, pair in enumerate(generate_pairs())]
    settings = write_dataset(rows, header=f"{INTER_HEADER}\ttimestamp:float") | {"epochs": 1}
    write_knowledge_graph()
    expected = {"settings": settings, "cases": CASES}
    exec(RUN_CASES, expected)

    stdout = run_forked_python(
        "-c",
        f"import json, sys; sys.path.insert(0, {str(RECBOLE_1_2_0)!r})\n"
        f"settings, cases = {settings}, {CASES + UNSUPPORTED_CASES}\n"
        f"{RUN_CASES}print(json.dumps(results))",
    )

    results = json.loads(stdout.splitlines()[-1])
    assert all(isinstance(metrics, dict) for metrics in expected["results"][1:])
    assert results[: -len(UNSUPPORTED_CASES)] == expected["results"]
    for message in results[-len(UNSUPPORTED_CASES) :]:
        assert "pip install --no-deps recbole==1.2.1" in message
