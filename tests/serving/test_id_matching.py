"""An ID with altered zero padding, separators or precision is rejected instead of mismatched."""

import pandas as pd
import pytest

from recbole_spectral import Recommender, SpectralError
from tests.io.helpers import write_files

PAIRS = pd.DataFrame({"user": [1, 2, 2, 2, 3], "item": [1, 2, 3, 4, 2]})


@pytest.fixture
def recommender():
    recommender = Recommender.fit(PAIRS, "MostPop")
    recommender.save("model.pth")
    return recommender


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.recommend(1, deny=["001"]),
        lambda model: model.recommend(1, allow=[2, "001"]),
        lambda model: model.recommend(1, deny={"001": [2]}),
        lambda model: model.recommend(1, allow={1: ["001"]}),
        lambda model: model.recommend(1, deny=pd.DataFrame({"user": ["001"], "item": [2]})),
        lambda model: model.recommend("001", on_unknown="popular"),
        lambda model: model.recommend_for({"new": [2, "001"]}),
        lambda model: model.set_titles({"001": "Up", 2: "Heat"}),
        lambda model: model.update(remove_users=["001"]),
    ],
    ids=[
        "deny",
        "allow",
        "deny_key",
        "allow_value",
        "deny_frame",
        "user",
        "history",
        "titles",
        "remove_users",
    ],
)
def test_zero_padded_id_is_rejected(recommender, call):
    with pytest.raises(SpectralError, match="'001', but the model has '1'"):
        call(recommender)


@pytest.mark.parametrize(
    ("flag", "content", "message"),
    [
        ("--deny_pairs", "user,item\n001,2\n", "'001', but the model has '1'"),
        ("--allow_pairs", "user,item\n1,001\n", "'001', but the model has '1'"),
        ("--deny_file", "001\n", "'001', but the model has '1'"),
        ("--deny_file", "2\n9.78014E+12\n", "'9.78014E+12' in ids.csv is not a valid ID"),
    ],
    ids=["padded_user", "padded_item", "padded_line", "rounded_line"],
)
@pytest.mark.usefixtures("recommender")
def test_command_rejects_altered_id(run_cli, flag, content, message):
    write_files({"ids.csv": content})

    status, stdout, stderr = run_cli("recommend", "model.pth", "--users", 1, flag, "ids.csv")

    assert status == 1
    assert stdout == ""
    assert message in stderr


@pytest.mark.parametrize(
    "spelling", ["1,001", "1.001", "1\xa0001"], ids=["comma", "point", "space"]
)
def test_id_with_digit_separator_is_rejected(spelling):
    recommender = Recommender.fit(PAIRS + 1000, "MostPop")

    with pytest.raises(SpectralError, match="but the model has '1001'"):
        recommender.update(pd.DataFrame({"user": [spelling], "item": [1002]}))


def test_other_unknown_ids_remain_valid(recommender):
    recommendations = recommender.recommend(1, deny={"009": [2], 1: ["099", 3]})

    assert recommendations["item_id"].tolist() == [2, 4]


def test_padding_is_significant_if_model_distinguishes_it():
    recommender = Recommender.fit(PAIRS.assign(user=["7", "007", "007", "007", "3"]), "MostPop")

    assert recommender.recommend("7", deny={"007": [2], "07": [3]})["item_id"].tolist() == [2, 3, 4]


def test_lists_of_equal_user_ids_are_merged(recommender):
    assert recommender.recommend(1, deny={1: [2], "1": [3]})["item_id"].tolist() == [4]


def test_text_id_converts_integer_ids_to_text(recommender, run_cli):
    recommender.update(pd.DataFrame({"user": ["U1"], "item": ["A1"]})).save("model.pth")

    recommender.recommend(recommender.users).to_parquet("python.parquet")
    assert run_cli("recommend", "model.pth", "--all", "--output", "command.parquet").status == 0

    for path in ("python.parquet", "command.parquet"):
        assert set(pd.read_parquet(path)["item_id"]) == {"1", "2", "3", "4", "A1"}
