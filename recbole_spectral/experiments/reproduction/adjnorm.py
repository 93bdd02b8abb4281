"""The experiments and claims of the r-AdjNorm paper (Zhao et al., 2022)."""

from collections.abc import Sequence
from typing import override

from recbole_spectral.config.values import Settings
from recbole_spectral.experiments.execution.jobs import FinishedJob
from recbole_spectral.experiments.reproduction.claims import (
    Claim,
    Contrast,
    list_ascending_contrasts,
)
from recbole_spectral.experiments.reproduction.study import Study, read_plan_config

_NDCG = "ndcg@20"
_NOV = "nov@20"
_PRU = "pru@20"
_NO_LOSS = 0.99  # A factor on NDCG. A smaller loss than 1% counts as none.
_BACKBONES = {"AdjNormLightGCN": "LightGCN", "AdjNormLRGCCF": "LR-GCCF", "AdjNormSGL": "SGL"}
_TRADING_BASELINES = ("NS", "Reg", "PPNW", "PC", "DegDrop")
_BASELINES = (*_TRADING_BASELINES, "MACR")
_UNDEBIASED = "no debiasing"
_MATCHED_SEED_COUNT = 3


def _name_exponent(r: float) -> str:
    return f"AdjNormLightGCN r={r}"


def _name_depth(depth: int, r: float) -> str:
    return f"AdjNormLightGCN n_layers={depth} r={r}"


def _list_bias_contrasts(*rows: str) -> list[Contrast]:
    """State that each row is more novel than the previous one, by both metrics."""
    return list_ascending_contrasts(_NOV, rows) + list_ascending_contrasts(_PRU, reversed(rows))


_BACKBONE_CLAIMS = [
    Claim(
        "Graph models are more accurate than MF",
        [Contrast(_NDCG, label, "MF") for label in _BACKBONES.values()],
    ),
    Claim(
        "LightGCN and LR-GCCF are more popularity-biased than MF",
        _list_bias_contrasts("LightGCN", "MF") + _list_bias_contrasts("LR-GCCF", "MF"),
    ),
    Claim(
        "SGL is more accurate and more novel than LightGCN",
        [Contrast(_NDCG, "SGL", "LightGCN"), *_list_bias_contrasts("LightGCN", "SGL")],
    ),
]
_EXPONENT_CLAIMS = [
    Claim(
        "Nov rises and PRU falls with r",
        _list_bias_contrasts(*map(_name_exponent, (-0.5, 0, 0.5, 1, 1.5))),
    ),
    Claim(
        "Accuracy rises and then falls with r",
        [Contrast(_NDCG, _name_exponent(0.5), _name_exponent(extreme)) for extreme in (-0.5, 1.5)],
    ),
    Claim(
        "r = 1 is more accurate than r = 0", [Contrast(_NDCG, _name_exponent(1), _name_exponent(0))]
    ),
    Claim(
        "r = 0.75 is more novel than r = 0.5",
        _list_bias_contrasts(_name_exponent(0.5), _name_exponent(0.75)),
    ),
    Claim(
        "r = 0.75 loses no accuracy against r = 0.5",
        [Contrast(_NDCG, _name_exponent(0.75), _name_exponent(0.5), _NO_LOSS)],
    ),
]
_SGL_CLAIMS = [
    Claim(
        "r-AdjNorm makes SGL more novel",
        _list_bias_contrasts(*(f"SGL with r-AdjNorm r={r}" for r in (0.5, 0.75, 1))),
    ),
    Claim(
        "In SGL, r = 0.75 is more accurate and more novel than a larger ssl_weight",
        [
            Contrast(_NDCG, "SGL with r-AdjNorm r=0.75", "SGL ssl_weight=0.5"),
            *_list_bias_contrasts("SGL ssl_weight=0.5", "SGL with r-AdjNorm r=0.75"),
        ],
    ),
]
_MATCHED_CLAIMS = [
    Claim(
        "The baselines lose accuracy to reach MF's novelty",
        [Contrast(_NDCG, _UNDEBIASED, label) for label in _TRADING_BASELINES],
    ),
    Claim(
        "MACR is the least accurate baseline",
        [Contrast(_NDCG, label, "MACR") for label in _TRADING_BASELINES],
    ),
    Claim(
        "PC is the most accurate baseline",
        [Contrast(_NDCG, "PC", label) for label in _BASELINES if label != "PC"],
    ),
    Claim(
        "r-AdjNorm reaches MF's novelty without losing accuracy",
        [Contrast(_NDCG, "r-AdjNorm", _UNDEBIASED, _NO_LOSS)],
    ),
    Claim(
        "r-AdjNorm is as accurate as every baseline at MF's novelty",
        [Contrast(_NDCG, "r-AdjNorm", label, _NO_LOSS) for label in _BASELINES],
    ),
    Claim(
        "r-AdjNorm has a lower PRU than every baseline at MF's novelty",
        [Contrast(_PRU, label, "r-AdjNorm") for label in _BASELINES],
    ),
]
_DEPTH_CLAIMS = [
    Claim(
        "LightGCN's popularity bias grows with depth",
        _list_bias_contrasts(*(_name_depth(depth, 0.5) for depth in (10, 4, 2, 1))),
    ),
    Claim(
        "Accuracy rises and then falls with depth",
        [Contrast(_NDCG, _name_depth(4, 0.5), _name_depth(depth, 0.5)) for depth in (1, 10)],
    ),
    Claim(
        "In a deep model, a higher r has a lower PRU",
        list_ascending_contrasts(_PRU, (_name_depth(10, r) for r in (1, 0.75, 0.5, 0))),
    ),
]
_TRAINER_CLAIMS = [
    Claim(
        f"With {mode} training, r = 1 is more novel and less accurate than r = 0.5",
        [
            *_list_bias_contrasts(f"{mode}, r=0.5", f"{mode}, r=1"),
            Contrast(_NDCG, f"{mode}, r=0.5", f"{mode}, r=1"),
        ],
    )
    for mode in ("full-batch", "mini-batch")
]

_COMMON_EXPERIMENTS = ("regularization", "backbones", "r", "debias", "matched", "sgl")
_PAPER_EXPERIMENTS = (*_COMMON_EXPERIMENTS, "depth", "debias-lrgccf", "matched-lrgccf")


class AdjNormStudy(Study):
    """The paper's tables and figures, on a split of about 72:8:20, without a refit.

    "regularization" selects each backbone's `reg_weight`. "debias" matches each method to MF's
    novelty with one seed, and "matched" repeats those settings with several.
    """

    title = "r-AdjNorm"
    experiments_by_dataset = {
        "yelp2018": _PAPER_EXPERIMENTS,
        "gowalla": (*_COMMON_EXPERIMENTS, "trainers"),
        "amazon-book": _PAPER_EXPERIMENTS,
    }
    prerequisites = {
        **dict.fromkeys(("backbones", "debias", "debias-lrgccf"), ("regularization",)),
        **dict.fromkeys(("r", "sgl", "depth", "trainers"), ("backbones",)),
        "matched": ("debias",),
        "matched-lrgccf": ("debias-lrgccf",),
    }
    claims = {
        "backbones": _BACKBONE_CLAIMS,
        "r": _EXPONENT_CLAIMS,
        "matched": _MATCHED_CLAIMS,
        "sgl": _SGL_CLAIMS,
        "depth": _DEPTH_CLAIMS,
        "matched-lrgccf": _MATCHED_CLAIMS,
        "trainers": _TRAINER_CLAIMS,
    }

    @override
    def get_reference_runs(self) -> Sequence[FinishedJob]:
        return self.results["backbones"].runs if "backbones" in self.results else ()

    @override
    def build_plan(self, experiment: str) -> Settings:
        name, _, suffix = experiment.partition("-")
        plan = read_plan_config(f"adjnorm-{'debias' if name == 'matched' else name}")
        if suffix:
            plan["model"] = "AdjNormLRGCCF"
        if name == "matched":
            plan = self._build_matched_plan(plan, experiment.replace("matched", "debias"))
        if name != "regularization":
            entries = plan.get("models") or plan.get("curves") or [plan]
            for entry in (*entries, *plan.get("baselines", ())):
                entry.update(self._select_reg_weight(plan | entry))
        return plan | {"refit": False}

    def _select_reg_weight(self, settings: Settings) -> Settings:
        """Return the best `reg_weight` on validation data for the backbone of `settings`."""
        if "regularization" not in self.results:
            return {}
        label = "MF" if settings.get("n_layers") == 0 else _BACKBONES[settings["model"]]
        results, runs = self.results["regularization"]
        score_column = f"valid_{runs[0].job.settings['valid_metric'].lower()}"
        scores = results[results["model"] == label].groupby("reg_weight")[score_column].mean()
        return {"reg_weight": float(scores.idxmax())}

    def _build_matched_plan(self, sweep_plan: Settings, sweep_name: str) -> Settings:
        """Build a comparison of the setting that `sweep_plan` has matched for each method.

        A method that does not reach MF's novelty gets its most novel setting, under a label that no
        claim refers to.
        """
        backbone = {"model": sweep_plan["model"]}
        sweep_result = self.results.get(sweep_name)
        models = [*sweep_plan["baselines"], backbone | {"label": _UNDEBIASED}]
        for curve in sweep_plan["curves"]:
            key = curve.pop("param", sweep_plan["param"])
            curve[key] = curve.pop("values")[0]
            if sweep_result:
                match = sweep_result.results.attrs["match"][curve["label"]]
                curve[key] = (match["matched"] or match["most_novel"])[key]
                if not match["matched"]:
                    curve["label"] += " (below MF's Nov)"
            models.append(backbone | curve)
        # The paper tests against PC, whose label can have the suffix.
        baseline = next(entry["label"] for entry in models if entry.get("debias") == "pc")
        return {
            "models": models,
            "r": sweep_plan["r"],
            "baseline": baseline,
            "seeds": _MATCHED_SEED_COUNT,
        }
