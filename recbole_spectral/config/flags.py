"""Extract config settings from command-line arguments."""

import re
from collections.abc import Container, Sequence
from typing import NamedTuple

from recbole_spectral.config.values import KEYWORD_VALUES, LIST_KEYS, Settings, parse_value
from recbole_spectral.errors import SpectralError

_FLAG_PATTERN = re.compile(r"--|-[a-zA-Z](=|$)")  # It does not match a negative number.


class ParsedFlags(NamedTuple):
    """A command line, divided into config settings and all other arguments."""

    remaining_args: list[str]
    settings: Settings


def split_flags(arguments: Sequence[str], command_flags: Container[str] = ()) -> ParsedFlags:
    """Parse each `--key=value`, `--key value ...` or `--key` (for True) as a config setting.

    Args:
        arguments: The command line without the program name.
        command_flags: The flags that are not config keys, such as `--help`.

    Raises:
        SpectralError: A key has two different values.
    """
    remaining_args: list[str] = []
    settings: Settings = {}
    for flag, *words in _group_by_flag(arguments):
        name, has_value, inline_value = flag.partition("=")
        key = name[2:]
        if name in command_flags or not (name.startswith("--") and key):
            remaining_args += [flag, *words]
            continue
        if has_value:
            words.insert(0, inline_value)
        length = _count_value_words(key, words, is_inline=bool(has_value))
        remaining_args += words[length:]
        value = parse_value(key, " ".join(words[:length]) if length else "True")
        if key in settings and settings[key] != value:
            raise SpectralError(f"--{key} is set twice, to {settings[key]!r} and to {value!r}")
        settings[key] = value
    return ParsedFlags(remaining_args, settings)


def _group_by_flag(arguments: Sequence[str]) -> list[list[str]]:
    """Group each flag with the arguments that follow it."""
    groups: list[list[str]] = []
    for argument in arguments:
        if not groups or _FLAG_PATTERN.match(argument):
            groups.append([])
        groups[-1].append(argument)
    return groups


def _count_value_words(key: str, words: list[str], is_inline: bool) -> int:
    """Count the leading `words` that form the value of `--KEY`.

    The count is 0 for a flag without a value, all words for a list or dict, and otherwise 1.

    Args:
        key: The name of the flag without its hyphens.
        words: The arguments between this flag and the next.
        is_inline: Whether the first word was attached to the flag, as in `--KEY=WORD`.
    """
    if not words:
        return 0
    if key == "trust_pickle" and not is_inline and words[0].lower() not in KEYWORD_VALUES:
        return 0  # The word is a positional argument, as in `evaluate --trust_pickle model.pth`.
    return len(words) if key in LIST_KEYS or words[0].startswith(("[", "{", "(")) else 1
