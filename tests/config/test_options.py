"""An invalid option is reported with its key, its constraint and its value."""

import pytest

from recbole_spectral import SpectralError
from recbole_spectral.config.model_options import AutoPSGEOptions, SGLOptions


@pytest.mark.parametrize(
    ("options_class", "key", "value", "constraint"),
    [
        (AutoPSGEOptions, "rank", 0, "be at least 1"),
        (AutoPSGEOptions, "rank", 2.5, "be a valid integer"),
        (AutoPSGEOptions, "rank", "many", "be a valid integer"),
        (AutoPSGEOptions, "rank", True, "be a number"),
        (AutoPSGEOptions, "head", "maybe", "be a valid boolean"),
        (AutoPSGEOptions, "response", [1.0], "have at least 26 items"),
        (SGLOptions, "n_layers", 1001, "be at most 1000"),
        (SGLOptions, "drop_ratio", 1, "be less than 1"),
        (SGLOptions, "ssl_tau", 0, "be greater than 0"),
        (SGLOptions, "type", "XY", "be 'ED', 'ND' or 'RW'"),
        (SGLOptions, "debias_strength", 0.5, "be unset unless debias selects a method"),
    ],
)
def test_error_states_key_constraint_and_value(options_class, key, value, constraint):
    with pytest.raises(SpectralError) as error:
        options_class.from_config({key: value})

    assert str(error.value) == f"{key} must {constraint}, got {value!r}"
