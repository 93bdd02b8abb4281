"""Synthetic datasets for the tests."""

from pathlib import Path

import numpy as np
import pandas as pd

INTER_HEADER = "user_id:token\titem_id:token"
TIMESTAMP_SETTINGS = {"load_col": {"inter": ["user_id", "item_id", "timestamp"]}}
_SPLIT_NAMES_BY_COUNT = {2: ["train", "test"], 3: ["train", "valid", "test"]}


def generate_pairs(n_users=60, n_items=50, per_user=12, seed=0):
    """Return `per_user` to `per_user + 4` distinct pairs per user, with Zipf-like popularity."""
    random = np.random.default_rng(seed)
    popularity = 1 / np.arange(4, n_items + 4)
    return [
        (f"u{user}", f"i{item}")
        for user in range(n_users)
        for item in random.choice(
            n_items, per_user + user % 5, replace=False, p=popularity / popularity.sum()
        )
    ]


def write_dataset(*splits, name="toy", header=INTER_HEADER):
    """Write an atomic file for each list of rows, and return the settings that load them.

    One list is an unsplit dataset, two are train and test, and three are train, valid and test.
    """
    settings = {"dataset": name, "show_progress": False, "use_gpu": False}
    stems = [name]
    if len(splits) > 1:
        settings["benchmark_filename"] = list(_SPLIT_NAMES_BY_COUNT[len(splits)])
        stems = [f"{name}.{split_name}" for split_name in settings["benchmark_filename"]]
    directory = Path("dataset", name)
    directory.mkdir(parents=True, exist_ok=True)
    for stem, rows in zip(stems, splits, strict=True):
        lines = [header, *("\t".join(map(str, row)) for row in rows)]
        (directory / f"{stem}.inter").write_text("\n".join(lines) + "\n")
    return settings


def list_raw_pairs(dataset):
    """Return the (user, item) raw IDs of each row of a RecBole dataset."""
    users = dataset.id2token("user_id", dataset.inter_feat["user_id"].numpy())
    items = dataset.id2token("item_id", dataset.inter_feat["item_id"].numpy())
    return list(zip(users.tolist(), items.tolist(), strict=True))


def write_item_features(path="features.csv", item_count=50):
    """Write two features for the items of `generate_pairs`, and return the path."""
    rows = (f"i{item},c{item % 4},t{item % 7}|t{item % 11}" for item in range(item_count))
    Path(path).write_text("\n".join(["item_id,category,tags", *rows]))
    return path


def generate_catalog(user_count=240, item_count=120, category_count=6):
    """Return a timestamped log in which each user prefers one category, and the items."""
    random = np.random.default_rng(0)
    users = np.arange(user_count).repeat(10)
    categories = np.where(
        random.random(len(users)) < 0.9,
        users % category_count,
        random.integers(category_count, size=len(users)),
    )
    log = pd.DataFrame(
        {
            "user_id": users,
            "item_id": categories
            + category_count * random.integers(item_count // category_count, size=len(users)),
            "timestamp": 1_700_000_000 + random.integers(10**7, size=len(users)),
        }
    )
    items = pd.DataFrame({"item_id": np.arange(item_count)})
    return log, items.assign(
        category=items["item_id"] % category_count, price=random.random(item_count)
    )
