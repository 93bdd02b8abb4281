"""Detect the methods that a user-defined subclass overrides, so that no fast path bypasses them."""

from collections.abc import Iterable

from recbole_spectral.config.class_references import list_custom_bases
from recbole_spectral.errors import SpectralError


def get_custom_methods(model_class: type) -> list[str]:
    """Return the names of the user-defined methods of `model_class` and its bases."""
    return [
        name
        for base in list_custom_bases(model_class)
        for name, attribute in vars(base).items()
        if hasattr(attribute, "__get__")
    ]


def reject_overrides(model_class: type, names: Iterable[str], reason: str) -> None:
    """Raise SpectralError if a user has defined one of the methods in `names`.

    Args:
        model_class: The class to check.
        names: The methods that the caller cannot call.
        reason: The end of the message: why they are not called, and the alternative.
    """
    overridden = [name for name in names if name in get_custom_methods(model_class)]
    if overridden:
        raise SpectralError(f"{model_class.__name__} overrides {', '.join(overridden)}, {reason}")


def reject_closed_form_loss(model_class: type) -> None:
    """Raise SpectralError if a user-defined closed-form model overrides `calculate_loss`."""
    reject_overrides(
        model_class, ("calculate_loss",), "but a closed-form fit has no loss: override solve"
    )
