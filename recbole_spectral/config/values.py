"""Parse config values from flags, strings and YAML files. Nothing is evaluated as code."""

import ast
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from recbole_spectral.config.safe_yaml import YamlLoader
from recbole_spectral.errors import SpectralError

PathLike = str | os.PathLike[str]
ConfigFiles = PathLike | Iterable[PathLike]
Settings = dict[str, Any]

# The words that denote True, False or None, in any letter case.
KEYWORD_VALUES = {"true": True, "false": False, "none": None, "null": None, "~": None}
# The keys whose value is always a list. DS is this package's split by dates.
LIST_KEYS = ("metrics", "topk", "benchmark_filename", "extra_keys", "eval_args.split.DS")
# The keys whose value stays a string, even if it resembles a number or a list.
_STRING_KEYS = re.compile(
    r"model|dataset|encoding|gpu_id|ip|valid_metric|item_features"
    r"|.*_(path|dir|separator|num_interval|FIELD|PREFIX|SUFFIX)|val_interval\..*"
)
# Intervals that are separated by spaces, of which one has an open end, such as `[1,3) (3,5]`.
_INTERVAL_LIST = re.compile(r"(?=.*(\[[^]\s]*\)|\([^)\s]*]))([(\[][\w.+-]+,[\w.+-]+[)\]] *)+")
_MAX_VALUE_LENGTH = 1_000_000  # characters
_MAX_FILE_BYTES = 4_000_000


def to_path_list(files: ConfigFiles | None) -> list[PathLike]:
    """Convert None, one path or several paths to a list."""
    return [files] if isinstance(files, str | os.PathLike) else list(files or ())


def read_config_files(
    files: ConfigFiles | None, on_duplicate: Callable[[str], None] | None = None
) -> Settings:
    """Read YAML files, of which later ones override earlier ones.

    Args:
        files: One path or several.
        on_duplicate: Receives a message for each key that has two different values in one file.
            Without it, such a key is an error.

    Raises:
        SpectralError: A file is missing, too large, or not a valid YAML mapping.
    """
    return overlay_settings(*(_read_config_file(p, on_duplicate) for p in to_path_list(files)))


def _read_config_file(path: PathLike, on_duplicate: Callable[[str], None] | None) -> Settings:
    if not Path(path).is_file():
        raise SpectralError(f"there is no config file at {path}")
    if Path(path).stat().st_size > _MAX_FILE_BYTES:
        raise SpectralError(f"config file {path} is too large: over {_MAX_FILE_BYTES:,} bytes")
    try:
        loader = YamlLoader(Path(path).read_bytes())
        content = loader.get_single_data()
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise SpectralError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    for key, first_line, second_line in loader.duplicate_keys:
        message = f"{path} has the key {key} twice, on lines {first_line} and {second_line}"
        if on_duplicate is None:
            raise SpectralError(message)
        on_duplicate(message)
    if not isinstance(content, dict | None):
        raise SpectralError(f"{path} must contain a YAML mapping, got {type(content).__name__}")
    return {str(key): _normalize_value(str(key), value) for key, value in (content or {}).items()}


def overlay_settings(*layers: Mapping[str, Any]) -> Settings:
    """Combine `layers` by top-level key, so that later layers override earlier ones.

    An overridden key moves to the end of the dict. `keys.merge_settings` applies the keys in order,
    so a later layer's `eval_args` then also overrides an earlier layer's `eval_args.mode`.
    """
    settings: Settings = {}
    for layer in layers:
        settings = {key: value for key, value in settings.items() if key not in layer} | dict(layer)
    return settings


def parse_settings(values: Mapping[Any, Any]) -> Settings:
    """Normalize keyword arguments or a `config_dict`. A string is parsed like a flag's value."""
    settings = {}
    for key, value in values.items():
        convert = parse_value if isinstance(value, str) else _normalize_value
        settings[str(key)] = convert(str(key), value)
    return settings


def parse_list(value: object) -> list[Any]:
    """Convert a collection, a single value, or a string such as `1 2`, `1,2` or `[1,2]` to a list.

    The string `[1,2] [3,4]` becomes a list of lists, and NumPy scalars become Python scalars.
    """
    if isinstance(value, str):
        return _parse_list_text(value)
    if isinstance(value, Mapping) or not isinstance(value, Iterable):
        value = [value]
    return [element.tolist() if hasattr(element, "tolist") else element for element in value]


def _parse_list_text(text: str) -> list[Any]:
    if _INTERVAL_LIST.fullmatch(text.strip()):
        return text.split()
    if not text.lstrip().startswith("["):
        return [_parse_literal(word) for word in text.replace(",", " ").split()]
    nested = parse_value("value", f"[{text.replace('] [', '], [')}]")
    if isinstance(nested, str):  # The brackets are not a list, as in the interval `[4,inf)`.
        return text.split()
    return nested if len(nested) > 1 else nested[0]


def parse_value(key: str, text: str) -> Any:
    """Parse `text` as a Python literal, or else as a YAML flow collection, or else as a string.

    Args:
        key: The config key. The values of some keys are always strings or always lists.
        text: The value as it is written on a command line.

    Raises:
        SpectralError: `text` is too long, or is a dict with a duplicate key.
    """
    if len(text) > _MAX_VALUE_LENGTH:
        raise SpectralError(
            f"{key} must have at most {_MAX_VALUE_LENGTH:,} characters, got {len(text):,}"
        )
    value = text if text == "~" and key.endswith("_separator") else _parse_literal(text)
    # Quotes distinguish a list of tokens to keep, such as ['1', '5'], from the interval [1,5].
    is_token_filter = key.startswith("val_interval") and ("'" in text or '"' in text)
    if _STRING_KEYS.fullmatch(key) and not is_token_filter:
        value = value if isinstance(value, str | None) else text
    elif value is text and text.lstrip().startswith(("[", "{")):  # It is not a Python literal.
        value = _parse_yaml_flow(key, text)
    return _normalize_value(key, value)


def _parse_literal(text: str) -> Any:
    """Parse a keyword or a Python literal, and return any other `text` unchanged."""
    stripped = text.strip()
    if stripped.lower() in KEYWORD_VALUES:
        return KEYWORD_VALUES[stripped.lower()]
    try:
        with warnings.catch_warnings(action="ignore"):  # Text may have invalid escape sequences.
            value = ast.literal_eval(stripped)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text
    return value if isinstance(value, str | int | float | list | tuple | dict) else text


def _parse_yaml_flow(key: str, text: str) -> Any:
    """Parse `[a, b]` or `{a: b}`, and return any other `text` unchanged."""
    # YAML requires a space after the colon, which users omit in a flag.
    source = re.sub(r"([{,]\s*\w+):(?=\S)", r"\1: ", text) if "{" in text else text
    try:
        loader = YamlLoader(source)
        value = loader.get_single_data()
    except (yaml.YAMLError, RecursionError, ValueError):
        return text
    if loader.duplicate_keys:
        raise SpectralError(f"{key} has the key {loader.duplicate_keys[0].key} twice")
    return value


def _normalize_value(key: str, value: Any) -> Any:
    """Convert `value` to the type that RecBole expects for `key`."""
    if key in LIST_KEYS and value is not None:
        return parse_list(value)
    if key.endswith("_separator") and value == r"\t":
        return "\t"
    if isinstance(value, Path) or (key == "dataset" and isinstance(value, int | float)):
        return str(value)
    return value


def get_nested_value(values: Mapping[str, Any], dotted_key: str) -> Any:
    """Return `values["a"]["b"]` for the key `a.b`, or None if it is absent."""
    value: Any = values
    for name in dotted_key.split("."):
        value = value.get(name) if isinstance(value, Mapping) else None
    return value


def is_temporal_split(eval_args: Mapping[str, Any]) -> bool:
    """Return whether `eval_args` orders by time (TO), or splits by time (TS) or by dates (DS)."""
    return eval_args["order"] == "TO" or bool({"TS", "DS"} & set(eval_args["split"] or ()))


def list_eval_modes(mode: object) -> list[Any]:
    """List the modes in `eval_args.mode`, which is one mode or a dict of modes by split."""
    return list(mode.values()) if isinstance(mode, dict) else [mode]


def is_full_ranking(settings: Settings) -> bool:
    """Return whether validation and test both rank all items, and not a sample."""
    eval_args = settings["eval_args"]
    return isinstance(eval_args, dict) and all(
        mode == "full" for mode in list_eval_modes(eval_args.get("mode", "full"))
    )
