"""The experiments and claims of the PSGE paper (D'Amico, Lawlor and Hurley, 2023)."""

from typing import override

from recbole_spectral.config.values import Settings
from recbole_spectral.experiments.reproduction.claims import (
    Claim,
    Contrast,
    list_ascending_contrasts,
)
from recbole_spectral.experiments.reproduction.study import Study, read_plan_config

_RECALL = "recall@20"
_NDCG = "ndcg@20"
_POPULARITY = "averagepopularity@20"


def _name_curve_point(beta_tilde: float) -> str:
    return f"PSGE beta_tilde={beta_tilde}"


def _list_accuracy_contrasts(higher: str, lower: str) -> list[Contrast]:
    return [Contrast(metric, higher, lower) for metric in (_RECALL, _NDCG)]


_TABLE_CLAIMS = [
    Claim(
        "PSGE is more accurate than LightGCN and BPR",
        _list_accuracy_contrasts("PSGE", "LightGCN") + _list_accuracy_contrasts("PSGE", "BPR"),
    ),
    Claim("PSGE's Recall is above that of EASE", [Contrast(_RECALL, "PSGE", "EASE")]),
    Claim(
        "PSGE is more accurate than SGMC, and SGMC than PureSVD",
        _list_accuracy_contrasts("PSGE", "SGMC") + _list_accuracy_contrasts("SGMC", "PureSVD"),
    ),
    Claim(
        "PSGE's NDCG is at least 11% above LightGCN's, which is the paper's smallest margin",
        [Contrast(_NDCG, "PSGE", "LightGCN", factor=1.11)],
    ),
    Claim("PSGE recommends less popular items than EASE", [Contrast(_POPULARITY, "EASE", "PSGE")]),
]
_CURVE_CLAIMS = [
    Claim(
        "Popularity rises with beta_tilde",
        list_ascending_contrasts(_POPULARITY, map(_name_curve_point, (0, 0.2, 0.4, 0.6, 0.8, 1))),
    ),
    Claim(
        "NDCG peaks between the extremes of beta_tilde",
        [Contrast(_NDCG, _name_curve_point(0.4), _name_curve_point(extreme)) for extreme in (0, 1)],
    ),
]


class PSGEStudy(Study):
    """A table of equally tuned models, and the `beta_tilde` curve of the tuned PSGE."""

    title = "PSGE"
    experiments_by_dataset = dict.fromkeys(
        ("ml-1m", "gowalla", "amazon-electronics"), ("table", "popularity")
    )
    prerequisites = {"popularity": ("table",)}
    claims = {"table": _TABLE_CLAIMS, "popularity": _CURVE_CLAIMS}

    @override
    def build_plan(self, experiment: str) -> Settings:
        if experiment == "table":
            return read_plan_config(f"psge-{self.dataset}")
        # The curve has one seed, because the search of each seed is valid only for its test split.
        runs = self.results["table"].runs if "table" in self.results else ()
        tuned = next((job.tuned_settings for job, _ in runs if job.label == "PSGE"), {})
        fit_values = {key: value for key, value in tuned.items() if key != "beta_tilde"}
        return read_plan_config("psge-popularity") | fit_values
