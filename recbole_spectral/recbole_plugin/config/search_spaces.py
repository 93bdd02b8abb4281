"""Parse search spaces in the notation of RecBole's hyper.test files, without `eval`."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from recbole_spectral.config.values import PathLike, parse_value
from recbole_spectral.errors import SpectralError, format_suggestion
from recbole_spectral.io.text_files import TextFile

_PARAMETERS_BY_DISTRIBUTION = {
    "choice": "a list of one or more values, such as [1,2]",
    "uniform": "the numbers low,high with low <= high",
    "loguniform": "the numbers low,high with low <= high",
    "quniform": "the numbers low,high,step with low <= high and step > 0",
}
_MAX_STEP_COUNT = 100_000  # For quniform, whose values `list_values` creates all at once.


class SearchDimension(NamedTuple):
    """The distribution of one config key in a search space.

    Attributes:
        distribution: "choice", "uniform", "loguniform" or "quniform", as in hyperopt.
        values: The alternatives of "choice", or else `[low, high]`, followed by the step for
            "quniform". The bounds of "loguniform" are natural logarithms.
    """

    distribution: str
    values: list[Any]

    def list_values(self) -> list[Any] | None:
        """List all possible values, or return None if the distribution is continuous."""
        if self.distribution != "quniform":
            return self.values if self.distribution == "choice" else None
        low, high, step = self.values
        # As in hyperopt, the values are multiples of the step. Rounding removes float error.
        return [round(n * step, 12) for n in range(round(low / step), round(high / step) + 1)]


def parse_dimension(key: str, definition: object) -> SearchDimension:
    """Parse a definition such as `choice [1,2]` or `uniform 0,1`. A list means a choice.

    Raises:
        SpectralError: The distribution is unknown, or its parameters are invalid.
    """
    if isinstance(definition, list):
        distribution = "choice"
        values = definition
    else:
        name, *parameters = str(definition).split(maxsplit=1) or [""]
        distribution = name.lower()
        values = parse_value("values", "".join(parameters))
    if distribution not in _PARAMETERS_BY_DISTRIBUTION:
        hint = format_suggestion(distribution, _PARAMETERS_BY_DISTRIBUTION)
        hint = hint or f"; it must be one of {', '.join(_PARAMETERS_BY_DISTRIBUTION)}"
        raise SpectralError(f"unknown distribution {distribution!r} for {key}{hint}")
    if not _are_valid_parameters(distribution, values):
        expected = _PARAMETERS_BY_DISTRIBUTION[distribution]
        raise SpectralError(f"{key} {distribution} needs {expected}, got {values!r}")
    if distribution == "quniform" and values[1] - values[0] > _MAX_STEP_COUNT * values[2]:
        raise SpectralError(f"{key} quniform has over {_MAX_STEP_COUNT:,} steps: use uniform")
    return SearchDimension(distribution, list(values))


def _are_valid_parameters(distribution: str, values: object) -> bool:
    match distribution, values:
        case "choice", [_, *_]:
            return True
        case "uniform" | "loguniform", [int() | float() as low, int() | float() as high]:
            return -math.inf < low <= high < math.inf
        case "quniform", [low, high, int() | float() as step]:
            return _are_valid_parameters("uniform", [low, high]) and 0 < step < math.inf
    return False


def read_search_space(path: PathLike) -> dict[str, SearchDimension]:
    """Read a hyper.test file, which has one `key definition` per line and `#` comments.

    Raises:
        SpectralError: The file is missing, or has a duplicate key or an invalid definition.
    """
    if not Path(path).is_file():
        raise SpectralError(f"there is no search space at {path}")
    space = {}
    lines = TextFile(Path(path)).read("save it as UTF-8").splitlines()
    entries = (line.partition("#")[0].split(maxsplit=1) for line in lines)
    for key, *definition in filter(None, entries):
        if key in space:
            raise SpectralError(f"{path} has the key {key} twice")
        space[key] = parse_dimension(key, "".join(definition))
    return space
