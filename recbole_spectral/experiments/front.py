"""A saved model's trade-off between accuracy and novelty, from one pass over its scores."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml
from recbole.config import Config

from recbole_spectral.config.keys import PROCESS_KEYS
from recbole_spectral.config.novelty_options import NoveltyOptions
from recbole_spectral.config.options import get_report_k
from recbole_spectral.config.values import (
    ConfigFiles,
    PathLike,
    Settings,
    is_full_ranking,
    to_path_list,
)
from recbole_spectral.errors import SpectralError, wrap_memory_errors
from recbole_spectral.evaluation.groups import POPULARITY_GROUPS, assign_popularity_groups
from recbole_spectral.evaluation.metrics import compute_mean_pru, compute_slot_mean
from recbole_spectral.evaluation.results import LabeledItems, Metrics
from recbole_spectral.experiments.execution.jobs import JobOutcome
from recbole_spectral.experiments.pipeline import PhaseTimer
from recbole_spectral.experiments.reporting import plots
from recbole_spectral.experiments.run import load_run
from recbole_spectral.io.locks import lock_directory
from recbole_spectral.io.output import OutputSet
from recbole_spectral.ranking.rerankers.factory import RerankerFactory
from recbole_spectral.ranking.top_k import PADDING
from recbole_spectral.recbole_plugin.config.building import (
    build_config,
    has_spectral_model,
    serialize_config,
)
from recbole_spectral.recbole_plugin.data.fingerprints import DATASET_KEYS, compute_test_fingerprint
from recbole_spectral.recbole_plugin.data.preparation import load_data
from recbole_spectral.recbole_plugin.evaluation.breakdowns import list_relevant_items
from recbole_spectral.recbole_plugin.evaluation.calibration import recommend_to_loader
from recbole_spectral.recbole_plugin.evaluation.metrics import DEGREES_KEY
from recbole_spectral.text import unescape_formula
from recbole_spectral.training.novelty_search import (
    create_candidate_requests,
    list_beta_tildes,
    rerank_labeled_items,
)

_NOVELTY_WEIGHTS = (0, 0.05, 0.11, 0.17, 0.23, 0.29, 0.35, 0.42, 0.5, 0.7, 1)
_BETA_TILDE_OFFSETS = (0, -0.1, -0.2, -0.35, -0.6)  # Each is added to the model's `beta_tilde`.
# This many leading offsets are evaluated at every novelty weight, and the others at weight 0 only.
_RERANKED_OFFSET_COUNT = 2
_SPLIT_KEYS = ("dataset", *DATASET_KEYS, "eval_args")  # The config keys that determine a split.
_DECIMALS = 4


@dataclass(frozen=True)
class _TestSet:
    """The test data of a run, with the settings that produced it and the K of its metrics."""

    fingerprint: str | None
    user_count: int
    settings: Settings
    k: int


@wrap_memory_errors()
def front(
    checkpoint: PathLike,
    *,
    beside: PathLike | Sequence[PathLike] = (),
    out: PathLike = "front",
    config_files: ConfigFiles = (),
    **settings: Any,
) -> pd.DataFrame:
    """Trace a saved model's accuracy against its novelty, like `recbole-spectral front`.

    The model is evaluated over a fixed grid of novelty weights (`novelty_price`) and, if it has a
    popularity exponent, of `beta_tilde`. All points are measured on the test split, so do not use
    them to select a setting. The files `front.csv`, `front.pdf` and `front.png` are written. The
    figure omits points whose NDCG is below 75% of the checkpoint's NDCG without reranking.

    Args:
        checkpoint: The path of a checkpoint that a run wrote.
        beside: Other checkpoints, or output directories of `compare` or `sweep`, to plot on the
            same axes. They must have the same test split.
        out: The output directory.
        config_files: One or several YAML files that override the checkpoint's config.
        **settings: Config keys that override the checkpoint, as for `evaluate`.

    Returns:
        One row per point, as in `front.csv`. `curve` is "MODEL, reranked" where the novelty
        weight varies, "MODEL, beta_tilde" where `beta_tilde` varies, or a label from `beside`.
        The other columns are `novelty_price`, `beta_tilde` where it applies, and `ndcg@K`,
        `recall@K`, `nov@K`, `pru@K`, `itemcoverage@K` and `tail_recall@K`, with the K of
        `valid_metric`. A directory in `beside` adds its swept keys and its other metrics.

    Raises:
        SpectralError: If `settings` has a novelty key, the checkpoint has no test data or does not
            use full ranking, or a path in `beside` is unreadable or has a different test split.

    Examples:
        >>> from recbole_spectral import run
        >>> points = front(run("PSGE", "ml-100k", rank=20).checkpoint)
        >>> points[points["curve"] == "PSGE, reranked"]["nov@10"].is_monotonic_increasing
        True
    """
    if novelty_keys := NoveltyOptions.from_config(settings).get_explicit_values():
        raise SpectralError(
            f"front does not accept {', '.join(novelty_keys)}: it varies the novelty weight itself"
        )
    other_paths = list(map(Path, to_path_list(beside)))
    for path in other_paths:
        if not (path.is_file() or (path / "results.csv").is_file()):
            raise SpectralError(
                f"beside must be a checkpoint or a directory with a results.csv, got {path}"
            )
    with lock_directory(out):
        output = OutputSet(out, "front", ["front.csv", "front.pdf", "front.png"])
        rows, test_set = _compute_curves(checkpoint, config_files, settings)
        for path in other_paths:
            if path.is_dir():
                rows += _iter_experiment_points(path, test_set)
            else:
                rows.append(_compute_checkpoint_point(path, settings, test_set))
        points = pd.DataFrame(rows)
        plots.save_figure(output, "front", plots.plot_front(points, test_set.k), points)
    return points


def _load_checkpoint(
    path: PathLike, config_files: ConfigFiles, settings: Settings
) -> tuple[Any, Any, _TestSet]:
    """Return a trainer with the saved model, the test loader, and the test data's identity."""
    _, trainer, loaders = load_run(path, config_files, settings, PhaseTimer())
    trainer.tensorboard.close()
    if not (loaders.test and is_full_ranking(trainer.config.final_config_dict)):
        raise SpectralError("front requires test data and eval_args.mode full")
    test_set = _TestSet(
        fingerprint=compute_test_fingerprint(loaders.test),
        user_count=loaders.test.ground_truth.compute_counts(None)["users"],
        settings=serialize_config(trainer.config),
        k=get_report_k(trainer.config),
    )
    return trainer, loaders.test, test_set


def _compute_curves(
    path: PathLike, config_files: ConfigFiles, settings: Settings
) -> tuple[list[Settings], _TestSet]:
    """Return the checkpoint's rows of front.csv, and the test set on which they were measured.

    The curves that vary the novelty weight come first, followed by the `beta_tilde` curve.
    """
    trainer, loader, test_set = _load_checkpoint(path, config_files, settings)
    name = trainer.config["model"]
    beta_tildes = list_beta_tildes(trainer.model, _BETA_TILDE_OFFSETS)
    grid = [
        (beta_tilde, _NOVELTY_WEIGHTS if index < _RERANKED_OFFSET_COUNT else (0,))
        for index, beta_tilde in enumerate(beta_tildes)
    ]
    weight_rows: list[Settings] = []
    beta_tilde_rows = []
    metrics_by_row = _evaluate_grid(trainer, loader, test_set.k, grid)
    for (beta_tilde, weights), points in zip(grid, metrics_by_row, strict=True):
        columns = {}
        if len(beta_tildes) > 1:
            value = round(trainer.model.beta_tilde, 3) if beta_tilde is None else beta_tilde
            columns = {"beta_tilde": value}
            beta_tilde_rows.append(
                {"curve": f"{name}, beta_tilde", "novelty_price": 0} | columns | points[0]
            )
        if len(weights) > 1:
            suffix = "" if beta_tilde is None else f" at beta_tilde {beta_tilde}"
            weight_rows += [
                {"curve": f"{name}, reranked{suffix}", "novelty_price": weight} | columns | point
                for weight, point in zip(weights, points, strict=True)
            ]
    return sorted(weight_rows, key=lambda row: row["curve"]) + beta_tilde_rows, test_set


def _compute_checkpoint_point(path: Path, settings: Settings, expected: _TestSet) -> Settings:
    """Return the row of a checkpoint in `beside`, without reranking."""
    overrides = {
        key: value for key, value in settings.items() if key in ("data_path", *PROCESS_KEYS)
    }
    trainer, loader, test_set = _load_checkpoint(path, (), overrides)
    if test_set.fingerprint != expected.fingerprint:
        raise SpectralError(_describe_split_mismatch(path, test_set.settings, expected.settings))
    # The grid has one point: the model's `beta_tilde`, at a novelty weight of 0.
    ((metrics,),) = _evaluate_grid(trainer, loader, expected.k, [(None, (0,))])
    return {"curve": _format_checkpoint_label(trainer.config, path)} | metrics


def _evaluate_grid(
    trainer: Any, loader: Any, k: int, grid: Sequence[tuple[float | None, Sequence[float]]]
) -> list[list[Metrics]]:
    """Compute the metrics of several novelty settings from one pass over the scores.

    Args:
        trainer: A trainer with the model.
        loader: The test loader.
        k: The number of recommendations per user.
        grid: Each row is a pair of a `beta_tilde` and the novelty weights to evaluate it at.
            A `beta_tilde` of None keeps the model's value.

    Returns:
        For each row of `grid`, the metrics at each of its weights.
    """
    requests = create_candidate_requests(trainer.model, [beta_tilde for beta_tilde, _ in grid], k)
    candidates_by_row = recommend_to_loader(trainer, loader, requests)
    user_degrees, item_degrees = trainer.eval_collector.data_struct.get(DEGREES_KEY)
    factory = RerankerFactory(user_degrees, item_degrees)
    is_tail = assign_popularity_groups(item_degrees) == POPULARITY_GROUPS.index("tail")
    relevant_tail_count = max(1, int(is_tail[list_relevant_items(loader)].sum()))

    def compute_metrics(candidates: LabeledItems, weight: float) -> Metrics:
        reranker = factory.create_reranker(weight, "auto", trainer.eval_collector.caps)
        labeled = rerank_labeled_items(candidates, reranker, k)
        items = labeled.items.numpy()
        covered_count = np.count_nonzero(np.bincount(items[items != PADDING]))
        metrics = {
            "ndcg": labeled.compute_accuracy("ndcg").mean(),
            "recall": labeled.compute_accuracy("recall").mean(),
            "nov": compute_slot_mean(items, factory.item_novelty),
            "pru": compute_mean_pru(items, item_degrees),
            "itemcoverage": covered_count / (len(item_degrees) - 1),  # Index 0 is padding.
            "tail_recall": is_tail[items[labeled.hits.numpy()]].sum() / relevant_tail_count,
        }
        return {f"{name}@{k}": round(float(value), _DECIMALS) for name, value in metrics.items()}

    return [
        [compute_metrics(candidates, weight) for weight in weights]
        for (_, weights), candidates in zip(grid, candidates_by_row, strict=True)
    ]


def _describe_split_mismatch(path: PathLike, actual: Settings, expected: Settings) -> str:
    differences = [
        f"{key} is {actual.get(key)}, not {expected.get(key)}"
        for key in _SPLIT_KEYS
        if actual.get(key) != expected.get(key)
    ]
    cause = "; ".join(differences) or "the data files differ"
    return f"{path} has a different split than the checkpoint: {cause}"


def _format_checkpoint_label(config: Config, path: Path) -> str:
    """Return the model's name, its non-default options, and the file name for uniqueness."""
    defaults = config.model_class.options_class().model_dump() if has_spectral_model(config) else {}
    options = (f"{key}={config[key]}" for key, value in defaults.items() if config[key] != value)
    # A generated file name ends in eight random hexadecimal digits. Keep only the last four.
    file_name = re.sub(r".*-[0-9a-f]{4}([0-9a-f]{4})$", r"\1", path.stem)
    return " ".join([config["model"], *options, f"({file_name})"])


def _read_results(directory: Path) -> pd.DataFrame:
    """Read results.csv, preserving labels such as "NA" or "007" and undoing formula escaping."""
    table = pd.read_csv(
        directory / "results.csv",
        dtype={"model": str, "dataset": str, "run": str},
        keep_default_na=False,
        na_values=[""],
    )
    for name in table.select_dtypes(exclude=["number", "bool"]):
        table[name] = table[name].map(
            lambda cell: unescape_formula(cell) if isinstance(cell, str) else cell
        )
    return table


def _recompute_test_fingerprint(settings: Settings, test_set: _TestSet) -> str | None:
    """Return the test fingerprint of a run of release 0.4.0, which did not store one.

    The checkpoint's data files are split again with the run's `settings`. The result is None if
    the run used a dataset of another name.
    """
    if settings["dataset"] != test_set.settings["dataset"]:
        return None
    split_settings = {key: settings[key] for key in _SPLIT_KEYS if key in settings}
    if "data_path" in test_set.settings:
        split_settings["data_path"] = test_set.settings["data_path"]
    config = build_config({"use_gpu": False}, stored=split_settings | {"model": "MostPop"})
    return compute_test_fingerprint(load_data(config).test)


def _select_runs(directory: Path, table: pd.DataFrame, test_set: _TestSet) -> pd.DataFrame:
    """Return the rows of the first dataset and seed that were evaluated on `test_set`."""
    try:
        runs = yaml.safe_load((directory / "configs.yaml").read_text("utf-8"))["runs"]
        configs = {key: runs[key]["config"] for key in table["run"]}
    except (OSError, yaml.YAMLError, KeyError, TypeError):
        raise SpectralError(f"{directory} has no configs.yaml for its results.csv") from None
    for _, rows in table.groupby(["dataset", "seed"], sort=False):
        # Prefer a run without `mask_history`. In a mixed comparison that is a general model, whose
        # test set the sequential models also have.
        key = min(rows["run"], key=lambda run: configs[run].get("mask_history") is not None)
        outcome = JobOutcome.load(directory / "runs" / f"{key}.npz") or JobOutcome()
        fingerprint = outcome.test_fingerprint
        if fingerprint is None and rows["users"].iloc[0] == test_set.user_count:
            fingerprint = _recompute_test_fingerprint(configs[key], test_set)
        if fingerprint == test_set.fingerprint:
            return rows.dropna(axis="columns", how="all")
    first_config = configs[table["run"].iloc[0]]
    raise SpectralError(_describe_split_mismatch(directory, first_config, test_set.settings))


def _iter_experiment_points(directory: Path, test_set: _TestSet) -> Iterator[Settings]:
    """Yield the label, swept keys and test metrics of an experiment's runs on `test_set`."""
    k = test_set.k
    table = _read_results(directory)
    required_columns = {f"ndcg@{k}", f"nov@{k}"}
    if required_columns <= set(table):
        table = _select_runs(directory, table, test_set)
    if not required_columns <= set(table):
        raise SpectralError(f"{directory} has no test NDCG@{k} and Nov@{k}")
    # In results.csv, the swept keys are the columns between `model` and `seed`.
    swept_keys = list(table.columns[1 : table.columns.get_loc("seed")])
    metric_keys = [
        key for key in table if re.fullmatch(rf"(?!valid_|\w+_(users|items)_).*@{k}", key)
    ]
    # The group metrics do not record their K, so it is only known if the runs have a single K.
    has_single_k = sum(key.startswith("ndcg@") for key in table) == 1
    for row in table.to_dict("records"):
        point = {"curve": row["model"]} | {key: row[key] for key in swept_keys + metric_keys}
        outcome = JobOutcome.load(directory / "runs" / f"{row['run']}.npz")
        if outcome and outcome.groups and outcome.has_default_groups and has_single_k:
            # The last popularity group is the tail.
            point[f"tail_recall@{k}"] = round(outcome.groups["recall"][-1], _DECIMALS)
        yield point
