"""The bundled models: torch modules that do not depend on RecBole.

The formulas use this notation:

- `R` is the binary (n_users, n_items) matrix of the training interactions. A repeated pair counts
  once, and index 0 of each axis is padding.
- The degrees `d_u` and `d_i` are the row and column sums of `R`, and `D_U` and `D_I` are their
  diagonal matrices. A zero degree to any power is 0.

To fit a model or a subclass, pass the class to `Recommender.fit` or `run`, which construct it.
"""

from recbole_spectral.models.autopsge.model import AutoPSGE
from recbole_spectral.models.base import ClosedFormModel, SpectralModel
from recbole_spectral.models.content import ContentCosine
from recbole_spectral.models.gfcf import GFCF
from recbole_spectral.models.graph.adjnorm import AdjNormLightGCN, AdjNormLRGCCF
from recbole_spectral.models.graph.sgl import AdjNormSGL
from recbole_spectral.models.mostpop import MostPop
from recbole_spectral.models.objective import ScoredPairs, TrainingBatch
from recbole_spectral.models.personal_frequency import PersonalFrequency
from recbole_spectral.models.psge import PSGE, SGMC, PureSVD
from recbole_spectral.runtime.devices import register_openmp_fork_handler

__all__ = [
    "GFCF",
    "PSGE",
    "SGMC",
    "AdjNormLRGCCF",
    "AdjNormLightGCN",
    "AdjNormSGL",
    "AutoPSGE",
    "ClosedFormModel",
    "ContentCosine",
    "MostPop",
    "PersonalFrequency",
    "PureSVD",
    "ScoredPairs",
    "SpectralModel",
    "TrainingBatch",
]

register_openmp_fork_handler()
