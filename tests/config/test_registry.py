"""The model registry describes every model without importing it."""

from pathlib import Path

import pytest

from recbole_spectral import SpectralError
from recbole_spectral.config.class_references import import_class
from recbole_spectral.config.registry import MODEL_SPECS, Origin, resolve_servable_spec
from recbole_spectral.config.search_spaces import BUILTIN_SEARCH_SPACES

SERVABLE_NAMES = [name for name, spec in MODEL_SPECS.items() if spec.is_servable]


@pytest.mark.parametrize("name", SERVABLE_NAMES)
def test_spec_agrees_with_model_class(name):
    spec = MODEL_SPECS[name]

    assert spec.model_class.__name__ == name
    assert spec.model_class.options_class is spec.options_class


@pytest.mark.parametrize("name", SERVABLE_NAMES)
def test_servable_spec_resolves_from_name_and_class(name):
    spec = MODEL_SPECS[name]

    assert resolve_servable_spec(name.lower()) is spec
    assert resolve_servable_spec(spec.model_class) is spec


def test_every_builtin_search_space_belongs_to_builtin_spec():
    for name, search_space in BUILTIN_SEARCH_SPACES.items():
        assert MODEL_SPECS[name].origin is Origin.BUILTIN
        assert MODEL_SPECS[name].search_space == search_space


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("absent_wrapper:Model", "needs the package absent, which is not installed"),
        ("absent:Model", "there is no module absent in"),
        ("absent.models:Model", r"there is no module absent\.models in"),
    ],
    ids=["missing_dependency", "missing_module", "missing_parent_package"],
)
def test_import_error_names_missing_module(reference, message):
    Path("absent_wrapper.py").write_text("import absent\n")

    with pytest.raises(SpectralError, match=message):
        import_class(reference)
