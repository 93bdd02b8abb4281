"""Redirect the TensorBoard logs of RecBole's trainers."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from logging import Logger
from pathlib import Path

from recbole.utils import utils
from torch.utils.tensorboard import SummaryWriter

from recbole_spectral.recbole_plugin.patching import AnyCallable, patch

_log_directory: ContextVar[Path | None] = ContextVar("tensorboard_directory", default=None)


@contextmanager
def redirect_tensorboard(directory: Path) -> Iterator[None]:
    """Make the trainers that are created in this context write their logs to `directory`."""
    token = _log_directory.set(directory)
    try:
        yield
    finally:
        _log_directory.reset(token)


@patch(utils, "get_tensorboard")
def _create_redirected_writer(original: AnyCallable, logger: Logger) -> SummaryWriter:
    """Apply `redirect_tensorboard`; RecBole always writes below the working directory."""
    directory = _log_directory.get()
    return original(logger) if directory is None else SummaryWriter(directory)
