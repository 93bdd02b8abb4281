"""The timed jobs. Each `create_*_job` function runs the untimed setup, and returns the job.

A job can return further values for its measurement. It returns "seconds" if only a part of its
run is to be timed, or if the time is extrapolated.

This module is also imported in unpatched RecBole, so the plugin is imported only inside functions.
"""

import itertools
import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from recbole.config import Config
from recbole.data import utils as data_utils
from recbole.data.dataloader import FullSortEvalDataLoader, TrainDataLoader
from recbole.data.interaction import Interaction
from recbole.model.abstract_recommender import AbstractRecommender
from recbole.trainer import Trainer
from recbole.utils import get_trainer, init_seed
from recbole.utils import utils as recbole_utils

from benchmarks import implicit_baseline

type Settings = dict[str, Any]
type Job = Callable[[], dict[str, Any] | None]
K = 20
_RUN_SETTINGS: Settings = {
    "topk": [K],
    "valid_metric": f"Recall@{K}",
    "show_progress": False,
    "refit": False,
}
# With these settings, all implementations do the same amount of work. `train_batch_size` keeps
# RecBole's default of 2048, because an explicit value would select `train_mode: mini_batch`.
_COMMON_SETTINGS = _RUN_SETTINGS | {
    "n_layers": 3,
    "embedding_size": 64,
    "metrics": ["Recall", "NDCG"],
}
# Lets `torch.load` unpickle arbitrary objects, which unpatched RecBole's checkpoints contain. The
# jobs load only checkpoints that they have written.
_PICKLE_ENVIRONMENT = {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}


@dataclass(frozen=True)
class Experiment:
    """A model with its config and its data."""

    config: Config
    train_loader: TrainDataLoader
    test_loader: FullSortEvalDataLoader
    model: AbstractRecommender

    def create_trainer(self) -> Trainer:
        """Create the trainer that RecBole selects for the model."""
        return get_trainer(self.config["MODEL_TYPE"], self.config["model"])(self.config, self.model)

    def create_test_loader(self, users_per_batch: int) -> FullSortEvalDataLoader:
        """Set `eval_batch_size`, whose unit is scores, and create a test loader that uses it."""
        self.config["eval_batch_size"] = users_per_batch * self.model.n_items
        loader = self.test_loader
        return type(loader)(self.config, loader.dataset, loader._sampler)


def create_experiment(settings: Settings, model: str, **overrides: Any) -> Experiment:
    """Load the data and construct the model through RecBole's API."""
    config = Config(model, config_dict=_COMMON_SETTINGS | settings | overrides)
    init_seed(config["seed"], config["reproducibility"])
    dataset = data_utils.create_dataset(config)
    train_loader, _, test_loader = data_utils.data_preparation(config, dataset)
    return Experiment(config, train_loader, test_loader, _create_model(config, train_loader))


def _create_model(config: Config, train_loader: TrainDataLoader) -> AbstractRecommender:
    model_class = recbole_utils.get_model(config["model"])
    return model_class(config, train_loader.dataset).to(config["device"])


def _find_largest_file(settings: Settings) -> Path:
    paths = Path(settings["data_path"], settings["dataset"]).glob("*.inter")
    return max(paths, key=lambda path: path.stat().st_size)


def _time_call(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def create_setup_job(settings: Settings, model: str) -> Job:
    """Time loading the data and constructing the model with its adjacency matrices."""

    def run_job() -> None:
        module = create_experiment(settings, model).model
        if model.startswith("AdjNorm"):  # It builds the matrices and their transposes lazily.
            for block in module.get_graphs()[0].blocks:
                _ = block.T

    return run_job


def create_read_job(settings: Settings) -> Job:
    """Time reading the atomic files."""
    columns = {"load_col": {"inter": ["user_id", "item_id", "timestamp"]}}
    config = Config("BPR", config_dict=settings | columns)
    return lambda: {"rows": len(data_utils.create_dataset(config))}


def create_convert_job(settings: Settings) -> Job:
    """Time `convert` on the dataset's largest file."""
    from recbole_spectral import convert

    path = _find_largest_file(settings)
    return lambda: {"rows": convert(path, "converted", overwrite=True)[0].rows}


class _TruncatedLoader:
    """Yields the first `step_count` batches of a loader, and records when each step starts."""

    def __init__(self, loader: TrainDataLoader, step_count: int) -> None:
        self._loader = loader
        self._step_count = min(step_count, len(loader))
        self.start_times: list[float] = []

    def __len__(self) -> int:
        return self._step_count

    def __iter__(self) -> Iterator[Interaction]:
        for batch in itertools.islice(self._loader, self._step_count):
            self.start_times.append(time.perf_counter())
            yield batch


def _time_epoch(
    train: Callable[[Iterable[Interaction]], object],
    loader: TrainDataLoader,
    step_count: int | None,
) -> float:
    """Return an epoch's seconds: its setup, plus a time extrapolated from `step_count` steps."""
    batches = _TruncatedLoader(loader, step_count or len(loader))
    start = time.perf_counter()
    train(batches)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    end = time.perf_counter()
    if len(batches) == len(loader):
        return end - start
    # The mean excludes the first step, which includes one-time initialization.
    seconds_per_step = (end - batches.start_times[1]) / (len(batches) - 1)
    return batches.start_times[0] - start + seconds_per_step * len(loader)


def create_epoch_job(settings: Settings, model: str, step_count: int | None) -> Job:
    """Time a mini-batch epoch, including negative sampling and the optimizer."""
    experiment = create_experiment(settings, model, train_batch_size=2048)
    trainer = experiment.create_trainer()
    epochs = itertools.count()

    def train_epoch(batches: Iterable[Interaction]) -> None:
        trainer._train_epoch(batches, next(epochs))

    return lambda: {"seconds": _time_epoch(train_epoch, experiment.train_loader, step_count)}


def _patch_pyg() -> None:
    """Let PyG 2.8 run on torch 2.16 and Python 3.15. Neither patch affects a training step."""
    # On import, PyG compiles two classes of its pooling layers with the removed `jit.script`.
    vars(torch.jit).setdefault("script", lambda cls: cls)
    from torch_geometric import inspector

    # Replace PyG's resolver of annotations, which calls a private function of `typing` whose
    # signature has changed.
    inspector.eval_type = lambda hint, names: eval(hint, names) if isinstance(hint, str) else hint


def create_pyg_epoch_job(settings: Settings, step_count: int | None) -> Job:
    """Time an epoch of PyG's LightGCN, on a prenormalized CSR graph with the plugin's sampler."""
    _patch_pyg()
    from torch_geometric.nn import LightGCN
    from torch_geometric.nn.conv.gcn_conv import gcn_norm
    from torch_geometric.utils import to_torch_csr_tensor

    experiment = create_experiment(settings, "AdjNormLightGCN")
    config = experiment.config
    history = experiment.model.history
    n_users = history.shape[0]
    node_count = sum(history.shape)
    adjacency = sp.block_array([[None, history], [history.T, None]])
    edges = torch.from_numpy(np.stack(adjacency.nonzero())).long().to(config["device"])
    edges, edge_weights = gcn_norm(edges, None, node_count, add_self_loops=False)
    graph = to_torch_csr_tensor(edges, edge_weights, node_count)
    model = LightGCN(node_count, config["embedding_size"], config["n_layers"], normalize=False)
    optimizer = torch.optim.Adam(model.to(config["device"]).parameters(), 1e-3)

    def train_epoch(batches: Iterable[Interaction]) -> None:
        for batch in batches:
            item_nodes = torch.cat([batch["item_id"], batch["neg_item_id"]]) + n_users
            pairs = torch.stack([batch["user_id"].repeat(2), item_nodes])
            optimizer.zero_grad()
            model.recommendation_loss(*model(graph, pairs).chunk(2), pairs.unique()).backward()
            optimizer.step()

    return lambda: {"seconds": _time_epoch(train_epoch, experiment.train_loader, step_count)}


def create_evaluation_job(
    settings: Settings, model: str, users_per_batch: int | None = None, **overrides: Any
) -> Job:
    """Time a full-ranking evaluation of the test split, including the graph propagation."""
    experiment = create_experiment(settings, model, **overrides)
    trainer = experiment.create_trainer()
    loader = experiment.test_loader
    if users_per_batch:
        loader = experiment.create_test_loader(users_per_batch)

    def run_job() -> None:
        # Clear the cached embeddings of RecBole's models and of the plugin's, as an epoch does.
        trainer.model.restore_user_e = None
        trainer.model.train()
        trainer.evaluate(loader, load_best_model=False)

    return run_job


def create_builtin_model_job(
    settings: Settings, model: str, step_count: int | None = None, user_count: int | None = None
) -> Job:
    """Time the construction, one epoch and one evaluation of a builtin model.

    The times are extrapolated from the first `step_count` steps and `user_count` test users.
    """
    config = Config(model, config_dict=_COMMON_SETTINGS | settings)
    dataset = data_utils.create_dataset(config)
    config["eval_batch_size"] = 128 * dataset.item_num  # 128 users; the key's unit is scores.
    train_loader, _, test_loader = data_utils.data_preparation(config, dataset)
    # The first optimizer imports torch's compiler. Create one now to keep that out of the timing.
    torch.optim.Adam([torch.zeros(1)])
    rows = test_loader.dataset.inter_feat
    last_user = test_loader.uid_list[:user_count][-1]
    sample = test_loader.dataset.copy(rows[rows["user_id"] <= last_user])
    sample_loader = type(test_loader)(config, sample, test_loader._sampler)
    extrapolation_factor = len(test_loader.uid_list) / len(sample_loader.uid_list)

    def run_job() -> dict[str, Any]:
        start = time.perf_counter()
        trainer = _resolve_trainer_class(config)(config, _create_model(config, train_loader))
        phases = {"build": time.perf_counter() - start}
        phases["epoch"] = _time_epoch(
            lambda batches: trainer._train_epoch(batches, 0), train_loader, step_count
        )
        sample_seconds = _time_call(lambda: trainer.evaluate(sample_loader, load_best_model=False))
        phases["evaluation"] = sample_seconds * extrapolation_factor
        return {"seconds": sum(phases.values()), "phases": phases}

    return run_job


def _resolve_trainer_class(config: Config) -> type[Trainer]:
    """Return the trainer that `run` would use if the plugin is loaded, and otherwise RecBole's."""
    plugin_trainers = sys.modules.get("recbole_spectral.recbole_plugin.training.trainers")
    if plugin_trainers:
        return plugin_trainers.get_trainer_class(config)
    return get_trainer(config["MODEL_TYPE"], config["model"])


def create_implicit_top_k_job(settings: Settings) -> Job:
    """Time implicit's top-K selection from precomputed factors, without propagation or metrics."""
    experiment = create_experiment(settings, "AdjNormLightGCN", use_gpu=False)
    users = experiment.test_loader.uid_list.numpy()
    user_factors, item_factors = experiment.model.get_factors()
    history = experiment.test_loader.uid2history_item.matrix[users]
    return _create_implicit_job(
        implicit_baseline.select_top_k,
        user_factors=user_factors.numpy()[users],
        item_factors=item_factors.numpy(),
        history=sp.csr_matrix(history, dtype=np.float32),
        k=K,
    )


def create_implicit_recommend_job(settings: Settings) -> Job:
    """Time implicit's `recommend` for all users."""
    model = create_experiment(settings, "AdjNormLightGCN", use_gpu=False).model
    user_factors, item_factors = model.get_factors()
    return _create_implicit_job(
        implicit_baseline.recommend_all,
        user_factors=user_factors.numpy(),
        item_factors=item_factors.numpy(),
        history=sp.csr_matrix(model.history, dtype=np.float32),
    )


def _create_implicit_job(function: Callable[..., Any], **arguments: Any) -> Job:
    def run_job() -> dict[str, Any]:
        report = implicit_baseline.call_implicit(function, **arguments)
        return {"seconds": report["seconds"], "bytes": report["bytes"]}

    return run_job


def create_psge_fit_job(settings: Settings, rank: int, solver: str, output_file: str) -> Job:
    """Time one SVD solver, and then write 2,000 users' top-K items to `output_file`."""
    from scipy.sparse.linalg import svds
    from sklearn.utils.extmath import randomized_svd

    from recbole_spectral.ranking.batch import BatchRecommender
    from recbole_spectral.ranking.mask import Mask
    from recbole_spectral.ranking.request import TopKRequest

    model = create_experiment(settings, "PSGE", rank=rank).model

    def solve_with_baseline() -> None:
        matrix = model.build_normalized_matrix(*model.get_exponents()).scipy_matrix
        if solver == "scikit-learn":
            _, _, right_vectors = randomized_svd(matrix, rank, random_state=0)
        else:
            _, _, right_vectors = svds(matrix, rank, solver=solver, random_state=0)
        model.item_vectors.copy_(torch.from_numpy(right_vectors.T.copy()))

    solve = model.solve if solver == "plugin" else solve_with_baseline

    def run_job() -> dict[str, Any]:
        start = time.perf_counter()
        solve()
        model.fitted.fill_(True).item()  # `item` synchronizes with the device.
        seconds = time.perf_counter() - start
        users = torch.linspace(1, model.n_users - 1, 2000).long().unique()
        scorer = model.create_user_scorer(users.to(model.device))
        recommender = BatchRecommender(scorer, Mask(model.history, users.numpy()), model.device)
        np.save(output_file, recommender.recommend(TopKRequest(K)).items.cpu().numpy())
        return {"seconds": seconds}

    return run_job


def create_run_job(settings: Settings, **overrides: Any) -> Job:
    """Time `run`, which loads the data, fits and tests."""
    from recbole_spectral import run

    run_settings: Settings = (
        _RUN_SETTINGS | settings | overrides | {"metrics": ["Recall", "NDCG", "Nov", "PRU"]}
    )
    return lambda: {"phases": run(**run_settings).seconds}


def create_process_job(settings: Settings, model: str, with_plugin: bool) -> Job:
    """Time a new process that imports everything, trains one epoch, validates and tests."""
    run_settings = _COMMON_SETTINGS | settings | {"model": model, "epochs": 1}
    config_file = f"{model}.yaml"
    Path(config_file).write_text(json.dumps(run_settings))
    if with_plugin:
        arguments = ["-m", "recbole_spectral", "run", "--config_files", config_file]
    else:
        arguments = [
            "-c",
            "from benchmarks.unpatched_recbole import load_unpatched_recbole\n"
            "load_unpatched_recbole()\n"
            "from recbole.quick_start import run_recbole\n"
            f"run_recbole(config_file_list=[{config_file!r}])",
        ]

    def run_job() -> dict[str, Any]:
        environment = os.environ | _PICKLE_ENVIRONMENT
        subprocess.run([sys.executable, *arguments], env=environment, check=True)
        return {"bytes": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024}

    return run_job


def create_per_user_job(settings: Settings, **overrides: Any) -> Job:
    """Time AutoPSGE's recommendations for 20,000 users in one call, and report seconds per user."""
    from recbole_spectral import Recommender

    path = _find_largest_file(settings)
    recommender = Recommender.fit(path, "AutoPSGE", hold_out="random", **overrides)
    users = np.random.default_rng(0).permutation(recommender.users)[:20_000].tolist()
    recommender.recommend(users[:1])  # Fills the model's caches.
    return lambda: {"seconds": _time_call(lambda: recommender.recommend(users, K)) / len(users)}


def create_batch_output_job(settings: Settings) -> Job:
    """Time fitting AutoPSGE on a Parquet log, and the command `recommend --all`."""
    import duckdb

    from recbole_spectral import Recommender
    from recbole_spectral.cli.main import main

    duckdb.read_csv(str(_find_largest_file(settings))).write_parquet("log.parquet")

    def fit_model() -> None:
        Recommender.fit("log.parquet", "AutoPSGE").save("model.pth")

    def write_recommendations() -> None:
        status = main(["recommend", "model.pth", "--all", "-k", str(K), "--output", "output/"])
        if status:
            raise RuntimeError(f"recommend exited with status {status}")

    return lambda: {
        "phases": {"fit": _time_call(fit_model), "recommend": _time_call(write_recommendations)}
    }


def _save_untrained_model(settings: Settings, model: str) -> str:
    experiment = create_experiment(settings, model, epochs=0)
    trainer = experiment.create_trainer()
    trainer.fit(experiment.train_loader, verbose=False)
    return trainer.saved_model_file


def _create_latency_job(recommend: Callable[[int], object]) -> Job:
    """Call `recommend` for the indices 1 to 301, and report the median time of the last 300."""

    def run_job() -> dict[str, Any]:
        end_times = []
        for index in range(1, 302):
            recommend(index)
            end_times.append(time.perf_counter())
        return {"seconds": float(np.median(np.diff(end_times)))}

    return run_job


def create_recommend_job(settings: Settings, all_users: bool) -> Job:
    """Time `Recommender.recommend` for all users in one call, or its latency for one user."""
    from recbole_spectral import Recommender

    path = _save_untrained_model(settings, "AdjNormLightGCN")
    recommender = Recommender.load(path, use_gpu=settings["use_gpu"])
    users = recommender.users
    if all_users:
        return lambda: {"rows": len(recommender.recommend(users))}
    return _create_latency_job(lambda index: recommender.recommend([users[index]]))


def create_full_sort_topk_job(settings: Settings) -> Job:
    """Measure the latency of RecBole's `full_sort_topk` for one user."""
    from recbole.utils.case_study import full_sort_topk

    experiment = create_experiment(settings, "BPR")
    loader = experiment.test_loader
    users = loader.uid_list.tolist()
    device = experiment.config["device"]
    return _create_latency_job(
        lambda index: full_sort_topk([users[index]], experiment.model, loader, 10, device)
    )


def create_load_job(settings: Settings) -> Job:
    """Time `Recommender.load` and the first request, which includes the lazy initialization."""
    from recbole_spectral import Recommender

    path = _save_untrained_model(settings, "AdjNormLightGCN")

    def run_job() -> None:
        recommender = Recommender.load(path, use_gpu=settings["use_gpu"])
        recommender.recommend(recommender.users[0])

    return run_job


def create_recbole_load_job(settings: Settings) -> Job:
    """Time RecBole's `load_data_and_model`."""
    from recbole.quick_start import load_data_and_model

    os.environ.update(_PICKLE_ENVIRONMENT)
    path = _save_untrained_model(settings, "LightGCN")
    return lambda: {"seconds": _time_call(lambda: load_data_and_model(path))}
