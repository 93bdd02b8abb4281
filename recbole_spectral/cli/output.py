"""The output of commands: logs on stderr and in a file, tables on stdout, and result files."""

import logging
import re
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from pathlib import Path
from typing import Any, override

from tabulate import tabulate

from recbole_spectral.errors import ANSI_COLOR_PATTERN
from recbole_spectral.text import to_printable

# RecBole's messages that are written only to the log file.
_VERBOSE_MESSAGE_PATTERN = re.compile(r"\[Training\]|\[Evaluation\]|valid result")


class _LogFormatter(logging.Formatter):
    """Removes color codes, and fills the placeholder `{level}` of the format string.

    The placeholder becomes a prefix such as "warning: " above INFO, and is empty otherwise.
    """

    @override
    def formatMessage(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        message = super().formatMessage(record).replace("{level}", level, 1)
        return ANSI_COLOR_PATTERN.sub("", message)


class _ConsoleFilter(logging.Filter):
    """Drops RecBole's verbose messages, and each warning whose text was already logged."""

    def __init__(self) -> None:
        self._logged_warnings: set[str] = set()

    @override
    def filter(self, record: logging.LogRecord) -> bool:
        message = ANSI_COLOR_PATTERN.sub("", record.getMessage())
        if record.levelno == logging.WARNING:
            if message in self._logged_warnings:
                return False
            self._logged_warnings.add(message)
        return not _VERBOSE_MESSAGE_PATTERN.match(message)


def log_to_console() -> None:
    """Replace the root logger's handlers with one for stderr, and silence verbose libraries."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_LogFormatter("{level}%(message)s"))
    handler.addFilter(_ConsoleFilter())
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    warnings.filterwarnings("ignore", module=r"recbole\.")  # RecBole calls deprecated functions.
    for library in ("fontTools", "matplotlib", "distributed"):
        logging.getLogger(library).setLevel(logging.ERROR)


def log_to_file(config: Mapping[str, Any]) -> None:
    """Add a log file under `log/MODEL/` that starts with the command line and `config`.

    RecBole names its TensorBoard run after this file.
    """
    root_logger = logging.getLogger()
    root_logger.setLevel((config["state"] or "INFO").upper())
    name = f"{config['model']}-{config['dataset']}-{datetime.now():%Y%m%d-%H%M%S-%f}.log"
    path = Path("log", config["model"], name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(ANSI_COLOR_PATTERN.sub("", f"{sys.argv}\n{config}"), encoding="utf-8")
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(_LogFormatter("%(asctime)s {level}%(message)s"))
    root_logger.addHandler(handler)


def format_table(rows: Iterable[Iterable[object]], headers: Sequence[str]) -> str:
    """Format a text table. Control characters in its cells are replaced with spaces."""
    cells = [list(map(to_printable, row)) for row in rows]
    return tabulate(cells, headers, disable_numparse=True)


def claim_result_file(path: str | Path | None, inputs: list[str]) -> AbstractContextManager[None]:
    """Return a context that locks `path` and checks that the command may replace it.

    The context does nothing if `path` is None. See `claim_output_file` for the checks.
    """
    from recbole_spectral.io.output import claim_output_file  # Deferred, as it imports pandas.

    return claim_output_file(path, inputs) if path else nullcontext()
