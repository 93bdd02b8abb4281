"""The config keys of `Recommender`."""

import pandas as pd

from recbole_spectral import Recommender


def test_dotted_extra_key_is_ignored_with_warning(caplog):
    log = pd.DataFrame({"user_id": [1, 2], "item_id": [1, 2]})

    Recommender.fit(log, "MostPop", extra_keys=["foo"], **{"foo.bar": 1})

    assert "does not accept foo.bar; the key is ignored" in caplog.text
