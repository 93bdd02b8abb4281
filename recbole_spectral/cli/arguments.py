"""The argument parser of a command, which can treat all undeclared flags as config keys."""

import argparse
import logging
import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn, override

from recbole_spectral.cli.argument_groups import Argument
from recbole_spectral.config.flags import split_flags
from recbole_spectral.config.key_validation import reject_misspelled_parameters, reject_unknown_keys
from recbole_spectral.config.keys import is_known_key
from recbole_spectral.config.values import Settings, read_config_files, to_path_list
from recbole_spectral.errors import SpectralError

_LOG_LEVELS = ("debug", "info", "warning", "error", "critical")
# The flags and keys whose values can name a user-defined class.
_CLASS_KEYS = ("model", "models", "baselines", "curves", "match_novelty", "metrics")


class _StoreOnceAction(argparse.Action):
    """Reject a flag that has two different values. By default, argparse keeps the last."""

    @override
    def __call__(
        self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        first_value = parser.parsed_values.setdefault(self.dest, value)
        if first_value != value:
            parser.error(f"{flag} is set twice, to {first_value!r} and to {value!r}")
        setattr(namespace, self.dest, value)


class CommandParser(argparse.ArgumentParser):
    """The parser of one command. It raises `SpectralError` instead of exiting.

    Args:
        command: The name of the command.
        description: The help text before the arguments.
        *groups: The command's arguments.
        epilog: The help text after the arguments.
    """

    def __init__(
        self,
        command: str,
        description: str | None,
        *groups: list[Argument],
        epilog: str | None = None,
    ) -> None:
        super().__init__(
            prog=f"recbole-spectral {command}",
            description=description,
            epilog=epilog,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        self.parsed_values: dict[str, object] = {}  # The state of `_StoreOnceAction`.
        self.register("action", None, _StoreOnceAction)
        for argument in chain(*groups):
            self.add_argument(*argument.flags, **argument.keywords)

    def add_exclusive_arguments(self, arguments: list[Argument], required: bool = False) -> None:
        """Add `arguments` of which at most one may be used, or exactly one if `required`."""
        group = self.add_mutually_exclusive_group(required=required)
        for argument in arguments:
            group.add_argument(*argument.flags, **argument.keywords)

    @override
    def error(self, message: str) -> NoReturn:
        raise SpectralError(f"{message} (see {self.prog} --help)")

    def parse_without_settings(self, argv: Sequence[str]) -> argparse.Namespace:
        """Parse the arguments of a command that accepts no config keys, and apply `--state`."""
        self.add_argument("--state", type=str.lower, choices=_LOG_LEVELS, help="logging level")
        args = self.parse_args(self._normalize_flags(argv))
        _set_log_level(vars(args).pop("state"))
        return args

    def parse_with_settings(self, argv: Sequence[str]) -> tuple[argparse.Namespace, Settings]:
        """Return the declared arguments, and all other flags as config settings."""
        flags = self._option_string_actions
        remaining_args, settings = split_flags(self._normalize_flags(argv), flags)
        args = self.parse_args(remaining_args)
        _set_log_level(settings.get("state"))
        flag_names = [flag.lstrip("-") for flag in flags]
        # The similarity is above the default, so only a close match is reported as a flag's typo.
        reject_misspelled_parameters(settings, flag_names, min_similarity=0.8)
        if "config_files" in args:  # RecBole also accepts "a.yaml b.yaml" as one argument.
            args.config_files = [
                path
                for text in args.config_files or ()
                for path in ([text] if Path(text).exists() else text.split())
            ]
        _reject_unknown_keys_early(args, settings)
        return args, settings

    def _normalize_flags(self, argv: Sequence[str]) -> list[str]:
        """Accept hyphens for underscores in the declared flags, such as `--deny-file`."""
        flags = {flag.replace("_", "-"): flag for flag in self._option_string_actions}
        partitions = (argument.partition("=") for argument in argv)
        return [flags.get(name, name) + separator + value for name, separator, value in partitions]


def _set_log_level(state: object) -> None:
    level = str(state).upper()
    if level in logging.getLevelNamesMapping():
        logging.getLogger().setLevel(level)


def _reject_unknown_keys_early(args: argparse.Namespace, settings: Settings) -> None:
    """Reject an unknown key in `settings` before the slow import of torch.

    The check is left to `build_config` if a value of `_CLASS_KEYS` may declare more keys: it names
    a `module:Class`, or is an experiment's model entry with `config_files` or `extra_keys`.
    """
    if all(map(is_known_key, settings)):
        return
    flag_values = {name: value for name, value in vars(args).items() if value}
    files = [*to_path_list(flag_values.get("file")), *flag_values.get("config_files", ())]
    merged = read_config_files(files) | flag_values | settings
    class_values = str([merged.get(key) for key in _CLASS_KEYS])
    if not re.search(r"\w:\w|config_files|extra_keys", class_values):
        reject_unknown_keys(settings, merged, str(merged.get("model")))
