"""The entry point of `recbole-spectral`, which dispatches to a command and reports its errors."""

import argparse
import atexit
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import NoReturn

from recbole_spectral.cli.models import describe_models
from recbole_spectral.cli.output import log_to_console
from recbole_spectral.errors import SpectralError, describe_error, format_suggestion
from recbole_spectral.version import __version__

# Each command is the function `main` of the module with its name.
COMMANDS = {
    "run": "fit, validate and test one model",
    "evaluate": "compute the metrics of a checkpoint",
    "compare": "compare models with a results table, paired tests and a report",
    "sweep": "plot accuracy against novelty over the values of a config key",
    "tune": "search a model's hyperparameters on validation data",
    "reproduce": "run the experiments of a paper and test its claims",
    "front": "plot the accuracy-novelty frontier of a checkpoint",
    "spectrum": "plot a dataset's singular values and LightGCN's filter response",
    "recommend": "recommend items from a checkpoint",
    "similar": "list similar items from a checkpoint",
    "update": "add interactions to a checkpoint, or remove users from it",
    "export": "export the user and item vectors of a checkpoint",
    "convert": "convert an interaction log to RecBole's atomic files",
    "models": "list the bundled models and their config keys",
}
_RESUME_HINTS = {
    "run": "; repeat the command with --resume to continue from the last checkpoint",
    **dict.fromkeys(("compare", "sweep", "tune", "reproduce"), "; repeat the command to resume"),
}
_BROKEN_PIPE_STATUS = 141  # 128 + SIGPIPE, as a shell reports it.


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. An error is printed as one line, or raised under `--state=debug`.

    Args:
        argv: The command and its arguments. Defaults to `sys.argv[1:]`.

    Returns:
        The exit status: 0 on success, 1 after an error, or 128 plus the number of a signal.
    """
    command, *command_argv = (sys.argv[1:] if argv is None else argv) or ["--help"]
    log_to_console()
    atexit.register(_skip_final_collection)
    try:
        if command.startswith("-"):
            _create_root_parser().parse_args([command])  # It prints the help or version, and exits.
        if command not in COMMANDS:
            raise SpectralError(f"unknown command {command}{format_suggestion(command, COMMANDS)}")
        with _install_process_handlers():
            return import_module(f"{__package__}.{command}").main(command_argv) or 0
    except KeyboardInterrupt as interrupt:
        print(f"interrupted{_RESUME_HINTS.get(command, '')}", file=sys.stderr)
        return 128 + (interrupt.args[0] if interrupt.args else signal.SIGINT)
    except BrokenPipeError:
        # Redirect stdout to the null device. Otherwise its flush at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE_STATUS
    except Exception as error:
        if logging.getLogger().isEnabledFor(logging.DEBUG):
            raise
        print(f"error: {describe_error(error)}", file=sys.stderr)
        return 1


def _create_root_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="recbole-spectral",
        description="Spectral recommenders (PSGE, r-AdjNorm) and novelty metrics for RecBole.",
        epilog=describe_models(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparsers.add_parser(name, help=summary)
    return parser


def _raise_interrupt(signal_number: int, frame: object) -> NoReturn:
    raise KeyboardInterrupt(signal_number)


@contextmanager
def _install_process_handlers() -> Iterator[None]:
    """Treat SIGTERM like Ctrl-C, and log an exception in another thread as one line."""
    # Only the main thread can set signal handlers.
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, _raise_interrupt)
    previous_hook = threading.excepthook
    threading.excepthook = lambda failure: logging.warning(
        "%s", describe_error(failure.exc_value or failure.exc_type())
    )
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        threading.excepthook = previous_hook


def _skip_final_collection() -> None:
    """Skip the garbage collection at exit, which takes a second with torch loaded."""
    # Triton needs the collection, because its bindings report uncollected objects as leaks.
    if "triton" not in sys.modules:
        gc.freeze()
