"""Read model names, config keys and defaults from RecBole's files, without importing RecBole."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from recbole_spectral.config.values import Settings, read_config_files

RECBOLE_DIRECTORY = Path(str(getattr(find_spec("recbole"), "origin", "."))).parent
_KEY_ACCESS_PATTERN = re.compile(r"""config(?:_dict)?(?:\[|\.get\()\s*["'](\w+)["']""")
_YAML_KEY_PATTERN = re.compile(r"^([\w-]+) *:", re.MULTILINE)


def find_accessed_keys(source: str) -> set[str]:
    """Return the keys that Python source reads as `config["key"]` or `config.get("key")`."""
    return set(_KEY_ACCESS_PATTERN.findall(source))


@cache
def read_source_keys(pattern: str) -> frozenset[str]:
    """Return the keys that RecBole's modules read, including those that have no default.

    Args:
        pattern: A glob relative to RecBole's package directory, such as `"data/*.py"`.
    """
    sources = (path.read_text("utf-8") for path in RECBOLE_DIRECTORY.glob(pattern))
    return frozenset().union(*map(find_accessed_keys, sources))


def read_yaml_keys(*patterns: str) -> set[str]:
    """Return the top-level keys of RecBole's files `properties/PATTERN.yaml`."""
    return {
        key
        for pattern in patterns
        for path in RECBOLE_DIRECTORY.glob(f"properties/{pattern}.yaml")
        for key in _YAML_KEY_PATTERN.findall(path.read_text("utf-8"))
    }


@cache
def read_recbole_defaults() -> Settings:
    """Return RecBole's defaults of the keys that do not depend on the model."""
    properties = RECBOLE_DIRECTORY / "properties"
    return read_config_files([properties / "overall.yaml", properties / "dataset/sample.yaml"])


@cache
def list_builtin_models() -> list[str]:
    """Return the names of RecBole's models. All but Pop and Random have a YAML file."""
    paths = RECBOLE_DIRECTORY.glob("properties/model/*.yaml")
    return ["Pop", "Random", *(path.stem for path in paths)]
