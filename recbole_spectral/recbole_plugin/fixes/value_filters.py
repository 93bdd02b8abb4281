"""Validate `val_interval`."""

from pandas.api.types import is_list_like
from recbole.data.dataset import Dataset
from recbole.utils import FeatureType

from recbole_spectral.config.intervals import parse_intervals
from recbole_spectral.errors import SpectralError
from recbole_spectral.recbole_plugin.patching import AnyCallable, patch


@patch(Dataset, "_filter_by_field_value")
def _validate_value_filters(original: AnyCallable, dataset: Dataset) -> None:
    """Reject a filter that does not match its column's type; RecBole drops the wrong rows."""
    for field, value in (dataset.config["val_interval"] or {}).items():
        if dataset.field2type.get(field) in (FeatureType.FLOAT, FeatureType.FLOAT_SEQ):
            try:
                parse_intervals(str(value))
            except ValueError as error:
                raise SpectralError(
                    f"val_interval.{field} must be an interval, got {value!r}: {error}"
                ) from None
        elif not (is_list_like(value) and all(isinstance(token, str) for token in value)):
            raise SpectralError(
                f"val_interval.{field} must be a list of quoted strings for a token column, "
                f"got {value!r}"
            )
    original(dataset)
