"""The benchmark suites that `--work` selects."""

from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

_LARGE_BATCH_FILE = Path(__file__).resolve().parents[1] / "configs/large-batch.yaml"
DEFAULT_BUDGET_SECONDS = 180
DEFAULT_SUITES = [
    "train-lightgcn",
    "train-sgl",
    "lightgcn",
    "lrgccf",
    "sgl",
    "evaluation",
    "reading",
    "set-up",
    "svd-256",
    "svd-1500",
    "one-user",
    "all-users",
    "loading",
    "autopsge-run",
]
# By builtin model, the numbers of training steps and of test users from which the time of unpatched
# RecBole is extrapolated. None evaluates all users. The plugin runs twice the steps, and all users.
_BUILTIN_SAMPLE_SIZES = {
    "EASE": (20, 2048),
    "ItemKNN": (20, 2048),
    "BPR": (40, 2048),
    "MultiVAE": (2, 1024),
    "LightGCN": (5, None),
    "SGL": (2, None),
    "NGCF": (4, None),
    "GCMC": (2, 512),
}


@dataclass(frozen=True)
class Case:
    """One implementation in a suite.

    Attributes:
        factory: The name of the function in `module` that creates the job.
        options: The keyword arguments of that function.
        with_plugin: False runs the job in unpatched RecBole.
        module: The name of a module of `benchmarks`.
        is_repeatable: False runs the job only once.
    """

    factory: str
    options: dict[str, Any] = field(default_factory=dict)
    with_plugin: bool = True
    module: str = "jobs"
    is_repeatable: bool = True


type Suite = dict[str, Case]  # By label. The first case is the plugin, and the rest are baselines.


def build_suites(
    full_epochs: bool = False,
    use_gpu: bool = False,
    output_directory: Path = Path(),
    budget_seconds: float = DEFAULT_BUDGET_SECONDS,
) -> dict[str, Suite]:
    """Return all suites by name.

    Args:
        full_epochs: Whether to time entire epochs, instead of extrapolating from the first steps.
        use_gpu: Whether the jobs run on a GPU.
        output_directory: Where the accuracy suite caches the tuning of its baselines.
        budget_seconds: The training time of each case of the convergence suite.
    """
    return (
        _build_training_suites(full_epochs)
        | _build_pipeline_suites(use_gpu)
        | _build_serving_suites()
        | {model: _build_builtin_suite(model, full_epochs) for model in _BUILTIN_SAMPLE_SIZES}
        | {
            "svd-256": _build_svd_suite(256, ["plugin", "arpack", "propack", "scikit-learn"]),
            "svd-1500": _build_svd_suite(1500, ["plugin", "arpack"]),
            "accuracy": _build_accuracy_suite(output_directory),
            "convergence": _build_convergence_suite(budget_seconds),
            **{f"trainers-{r}": _build_trainer_suite(r) for r in (0.5, 1)},
            "process-ItemKNN": _build_process_suite("ItemKNN", "ItemKNN"),
            "process-LightGCN": _build_process_suite("AdjNormLightGCN", "LightGCN"),
        }
    )


def _build_training_suites(full_epochs: bool) -> dict[str, Suite]:
    def create_case(model: str, step_count: int, with_plugin: bool = True) -> Case:
        """Create a case that extrapolates the time of an epoch from `step_count` steps."""
        options = {"model": model, "step_count": None if full_epochs else step_count}
        return Case("create_epoch_job", options, with_plugin)

    def create_training_suite(model: str, unpatched_epoch: Case) -> Suite:
        training = Case(
            "create_training_job", {"model": model}, module="training", is_repeatable=False
        )
        return {
            model: training,
            f"one epoch of unpatched {unpatched_epoch.options['model']}": unpatched_epoch,
        }

    unpatched_lightgcn = create_case("LightGCN", 8, with_plugin=False)
    unpatched_sgl = create_case("SGL", 2, with_plugin=False)
    return {
        "train-lightgcn": create_training_suite("AdjNormLightGCN", unpatched_lightgcn),
        "train-sgl": create_training_suite("AdjNormSGL", unpatched_sgl),
        "step": {"full-batch epoch": Case("create_step_job", module="training")},
        "lightgcn": {
            "AdjNormLightGCN": create_case("AdjNormLightGCN", 100),
            "unpatched LightGCN": unpatched_lightgcn,
            "PyG on CSR": Case("create_pyg_epoch_job", {"step_count": None if full_epochs else 8}),
        },
        "lrgccf": {
            "AdjNormLRGCCF": create_case("AdjNormLRGCCF", 100),
            "unpatched LightGCN": unpatched_lightgcn,
        },
        "sgl": {
            "AdjNormSGL": create_case("AdjNormSGL", 8),
            "unpatched SGL": unpatched_sgl,
        },
        "autopsge-run": {
            "AutoPSGE, validated and refitted": Case(
                "create_run_job", {"model": "AutoPSGE", "refit": True}
            ),
            "one epoch of unpatched LightGCN": unpatched_lightgcn,
        },
        "psge-run": {
            "PSGE at rank 256": Case(
                "create_run_job", {"model": "PSGE", "rank": 256, "eval_step": 0}
            )
        },
    }


def _build_convergence_suite(budget_seconds: float) -> Suite:
    def create_case(model: str, with_plugin: bool = True, **overrides: Any) -> Case:
        options = {"model": model, "budget_seconds": budget_seconds, **overrides}
        return Case(
            "create_convergence_job", options, with_plugin, module="training", is_repeatable=False
        )

    file_values = yaml.safe_load(_LARGE_BATCH_FILE.read_text())
    large_batch = {key: file_values[key] for key in ("train_batch_size", "learning_rate")}
    return {
        "full_batch": create_case("AdjNormLightGCN", train_mode="full_batch"),
        "mini_batch": create_case("AdjNormLightGCN", train_mode="mini_batch"),
        "mini_batch, large batches": create_case(
            "AdjNormLightGCN", train_mode="mini_batch", **large_batch
        ),
        "unpatched LightGCN": create_case("LightGCN", with_plugin=False),
    }


def _build_trainer_suite(r: float) -> Suite:
    def create_case(**overrides: Any) -> Case:
        options = {"r": r, **overrides}
        return Case("create_early_stopping_job", options, module="training", is_repeatable=False)

    return {
        "full_batch": create_case(),
        "mini_batch": create_case(epochs=2000, eval_step=5, stopping_step=6),
    }


def _build_pipeline_suites(use_gpu: bool) -> dict[str, Suite]:
    users_per_batch = 1024 if use_gpu else 128
    return {
        "evaluation": {
            "plugin, with Nov and PRU": Case(
                "create_evaluation_job",
                {"model": "AdjNormLightGCN", "metrics": ["Recall", "NDCG", "Nov", "PRU"]},
            ),
            "unpatched": Case("create_evaluation_job", {"model": "LightGCN"}, with_plugin=False),
            f"unpatched, {users_per_batch} users per batch": Case(
                "create_evaluation_job",
                {"model": "LightGCN", "users_per_batch": users_per_batch},
                with_plugin=False,
            ),
            "implicit's top-K": Case("create_implicit_top_k_job"),
        },
        "reading": {
            "atomic file": Case("create_read_job"),
            "unpatched": Case("create_read_job", with_plugin=False),
            "convert": Case("create_convert_job"),
        },
        "set-up": {
            "AdjNormLightGCN": Case("create_setup_job", {"model": "AdjNormLightGCN"}),
            "unpatched LightGCN": Case(
                "create_setup_job", {"model": "LightGCN"}, with_plugin=False
            ),
        },
    }


def _build_serving_suites() -> dict[str, Suite]:
    return {
        "one-user": {
            "Recommender.recommend": Case("create_recommend_job", {"all_users": False}),
            "unpatched full_sort_topk": Case("create_full_sort_topk_job", with_plugin=False),
        },
        "all-users": {
            "Recommender.recommend": Case("create_recommend_job", {"all_users": True}),
            "implicit's recommend": Case("create_implicit_recommend_job"),
        },
        "loading": {
            "Recommender.load": Case("create_load_job"),
            "unpatched load_data_and_model": Case("create_recbole_load_job", with_plugin=False),
        },
        "parquet-to-lists": {"AutoPSGE": Case("create_batch_output_job")},
        "per-user": {"AutoPSGE, local": Case("create_per_user_job", {"scoring": "local"})},
    }


def _build_builtin_suite(model: str, full_epochs: bool) -> Suite:
    step_count, user_count = _BUILTIN_SAMPLE_SIZES[model]
    plugin_options: dict[str, Any] = {"model": model}
    unpatched_options: dict[str, Any] = {"model": model}
    if not full_epochs:
        plugin_options["step_count"] = 2 * step_count
        unpatched_options |= {"step_count": step_count, "user_count": user_count}
    return {
        model: Case("create_builtin_model_job", plugin_options),
        "unpatched": Case("create_builtin_model_job", unpatched_options, with_plugin=False),
    }


def _build_svd_suite(rank: int, solvers: list[str]) -> Suite:
    return {
        solver: Case(
            "create_psge_fit_job", {"rank": rank, "solver": solver, "output_file": f"{solver}.npy"}
        )
        for solver in solvers
    }


def _build_accuracy_suite(output_directory: Path) -> Suite:
    def create_case(library: str, **parameters: Any) -> Case:
        options = {"library": library, "output_directory": str(output_directory), **parameters}
        return Case("create_accuracy_job", options, module="accuracy")

    suite = {
        "AutoPSGE, local": create_case("plugin", model="AutoPSGE", scoring="local"),
        "AutoPSGE": create_case("plugin", model="AutoPSGE"),
        "PSGE, rank 256": create_case("plugin", model="PSGE", rank=256),
        "ALS": create_case("als"),
    }
    if find_spec("sansa"):
        suite["sansa"] = create_case("sansa")
    return suite


def _build_process_suite(model: str, builtin_model: str) -> Suite:
    return {
        model: Case("create_process_job", {"model": model, "with_plugin": True}),
        f"unpatched {builtin_model}": Case(
            "create_process_job", {"model": builtin_model, "with_plugin": False}, with_plugin=False
        ),
    }
