"""List the bundled models with their config keys and default search spaces."""

from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from recbole_spectral.cli.arguments import CommandParser
from recbole_spectral.cli.output import format_table
from recbole_spectral.config.keys import PluginOptions
from recbole_spectral.config.options import Options
from recbole_spectral.config.registry import Origin, list_specs

_BOUND_OPERATORS = {"ge": ">=", "gt": ">", "le": "<=", "lt": "<"}
_TYPE_NAMES = {int: "integer", bool: "True, False", float: "number", str: "string"}


def main(argv: list[str]) -> None:
    """Run the `models` command."""
    CommandParser("models", __doc__).parse_args(argv)
    print(describe_models())


def describe_models() -> str:
    """Describe each bundled model, followed by the keys that the plugin adds to all models."""
    paragraphs = []
    for spec in list_specs(Origin.BUNDLED):
        paragraphs += [f"{spec.name}: {spec.description}", _format_key_table(spec.options_class)]
        if spec.search_space:
            lines = (f"  {key} {definition}" for key, definition in spec.search_space.items())
            paragraphs.append("\n".join(["Default search space of tune:", *lines]))
    paragraphs += ["Keys of all models, including RecBole's:", _format_key_table(PluginOptions)]
    return "\n\n".join(paragraphs)


def _format_key_table(options_class: type[Options]) -> str:
    headers = ["key", "default", "range", "description"]
    return format_table(format_option_rows(options_class), headers)


def format_option_rows(options_class: type[Options]) -> list[list[str]]:
    """Return the name, default, range and description of each key of `options_class`."""
    return [
        [
            key,
            "unset" if field.default is None else str(field.default),
            _describe_range(field),
            str(field.description),
        ]
        for key, field in options_class.model_fields.items()
    ]


def _describe_range(field: FieldInfo) -> str:
    """List the choices of `field`, or state its type and bounds, as in "number >= 0, < 1"."""
    is_optional = type(None) in get_args(field.annotation)
    value_type: Any = get_args(field.annotation)[0] if is_optional else field.annotation
    if get_origin(value_type) is Literal:
        return ", ".join(get_args(value_type))
    bounds = (
        f"{operator} {getattr(constraint, name)}"
        for constraint in field.metadata
        for name, operator in _BOUND_OPERATORS.items()
        if hasattr(constraint, name)
    )
    return f"{_TYPE_NAMES.get(value_type, 'list')} {', '.join(bounds)}".strip()
