"""Make RecBole 1.2.0 produce the results of 1.2.1, or reject what it does not support.

pip installs 1.2.0, because 1.2.1 requires a Ray release that has no wheel for current Python
versions.
"""

import recbole
import torch
from recbole.data.interaction import Interaction
from recbole.model.abstract_recommender import AbstractRecommender
from recbole.model.general_recommender.diffrec import DiffRec
from recbole.model.general_recommender.ldiffrec import LDiffRec
from torch import Tensor

from recbole_spectral.errors import SpectralError
from recbole_spectral.recbole_plugin.patching import AnyCallable, patch

IS_INSTALLED = recbole.__version__ == "1.2.0"
# The models, the split type and the config key that 1.2.1 adds.
_MISSING_FEATURES = ("AsymKNN", "GRU4RecCPR", "SASRecCPR", "TS", "knn_method")
_BROKEN_MODELS = ("FEARec",)  # Its sampler can loop forever.
# The models that apply dropout in evaluation too, and the attribute that stores its probability.
_DROPOUT_ATTRIBUTES = {"NGCF": "message_dropout", "GRU4RecKG": "dropout"}
# The defaults that 1.2.1 corrects, by model. 1.2.0 swaps these two values.
CORRECTED_DEFAULTS = {"S3Rec": {"aap_weight": 0.2, "mip_weight": 1.0}} if IS_INSTALLED else {}


def require_recbole_version(*names: str) -> None:
    """Raise an error if a model, key or split type in `names` requires RecBole 1.2.1."""
    requested = {name.lower() for name in names}
    for name in (*_MISSING_FEATURES, *_BROKEN_MODELS):
        if IS_INSTALLED and name.lower() in requested:
            raise SpectralError(
                f"{name} requires RecBole 1.2.1, but 1.2.0 is installed: "
                "run `pip install --no-deps recbole==1.2.1`"
            )


if IS_INSTALLED:

    @patch(AbstractRecommender, "train")
    def _disable_evaluation_dropout(
        original: AnyCallable, model: AbstractRecommender, mode: bool = True
    ) -> object:
        """Disable dropout in evaluation: these models create a new Dropout in each `forward`."""
        for base in type(model).__mro__:
            attribute = _DROPOUT_ATTRIBUTES.get(base.__name__)
            if attribute and base.__module__.startswith("recbole."):
                rate = vars(model).setdefault("training_dropout_rate", getattr(model, attribute))
                setattr(model, attribute, rate if mode else 0.0)
        return original(model, mode)

    @patch(DiffRec, "predict")
    @patch(LDiffRec, "predict")
    def _score_pairs(_original: AnyCallable, model: DiffRec, interaction: Interaction) -> Tensor:
        """Return one score per row; 1.2.0 scores each user against every item of the batch."""
        items = interaction[model.ITEM_ID]
        scores = model.full_sort_predict(interaction)
        return scores[torch.arange(len(items), device=items.device), items]
