"""Decompress and decode text files, find their header, and read them in chunks of lines."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product
from pathlib import Path
from typing import IO, Any, TextIO

from recbole_spectral.errors import SpectralError

SEPARATORS = ("\t", ",", ";", "|", "::")
MAX_HEADER_LINES = 100  # The header must be among this many lines.
MAX_LINE_LENGTH = 10_000_000  # characters
CHUNK_SIZE = 1 << 25  # characters; DuckDB parses a chunk of this size with several threads
# This Unicode noncharacter replaces undecodable bytes, which are an error only in a used column.
DECODING_ERROR_MARKER = "\ufdd0"
ENCODING_HINT = "set the `encoding` key, for example --encoding=cp1252 or --encoding=utf-16"
_HEADER_CHUNK_SIZE = 1 << 16  # characters
# `_LAST_NON_OPENING_QUOTE` searches only this many characters before the last quote of a chunk.
_QUOTE_SEARCH_LENGTH = 1 << 20
# Matches up to the last quote that cannot open a field. An odd number of quotes directly after a
# word character or one of .!?') either closes a field or is a literal character.
_LAST_NON_OPENING_QUOTE = re.compile(r'''.*[\w.!?')](?:"")*+"''', re.DOTALL)
_ERROR_HANDLER = "recbole_spectral.mark"
_DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_DECOMPRESSION_ERRORS = (EOFError, zipfile.BadZipFile, gzip.BadGzipFile, lzma.LZMAError, zlib.error)
_IGNORED_ZIP_MEMBER = re.compile(r"(^|/)(\.|__MACOSX|$)")  # hidden files, metadata, directories

codecs.register_error(_ERROR_HANDLER, lambda error: (DECODING_ERROR_MARKER, error.end))  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Header:
    """The layout of a delimited text file.

    Attributes:
        skip_count: The number of lines before the first row.
        separator: The text between two cells.
        cells: The label of each column. An unnamed column has "".
    """

    skip_count: int
    separator: str
    cells: list[str]


@dataclass(frozen=True)
class TextFile:
    """A text file, which may be compressed with gzip, bzip2, xz or zip.

    Attributes:
        path: The user's file, which error messages name.
        encoding: The name of a Python codec. None is UTF-8, with or without a byte order mark.
        content_path: A CSV conversion of the spreadsheet `path`, which is read instead.
    """

    path: Path
    encoding: str | None = None
    content_path: Path | None = None

    @property
    def suffix(self) -> str:
        """The suffix that identifies the file format, such as `.csv` for `log.csv.1.gz`.

        The suffixes of compression and of log rotation are skipped. For a zip archive, the name of
        its only member is used.
        """
        name = self.path.name.lower()
        if name.endswith(".zip"):
            with self._wrap_decompression_errors(), zipfile.ZipFile(self.path) as archive:
                name = self._get_only_member(archive).lower()
        return Path(re.sub(r"(\.\d+|\.gz|\.bz2|\.xz)+$", "", name)).suffix

    @cached_property
    def first_lines(self) -> list[str]:
        """The lines that may contain the header.

        Raises:
            SpectralError: If they are all blank, or the first nonblank one has a NUL character.
        """
        first_chunk = next(self.iter_chunks(chunk_size=_HEADER_CHUNK_SIZE), "")
        lines = first_chunk.split("\n", MAX_HEADER_LINES)[:MAX_HEADER_LINES]
        first_line = next(filter(str.strip, lines), "")
        if not first_line:
            raise SpectralError(f"{self.path} is empty")
        if "\0" in first_line:  # UTF-16 that was decoded as UTF-8
            raise self._create_encoding_error()
        return lines

    @property
    def first_line(self) -> str:
        """The first line that is not blank."""
        return next(filter(str.strip, self.first_lines))

    @contextmanager
    def open_bytes(self) -> Iterator[IO[bytes]]:
        """Yield the decompressed content."""
        path = self.content_path or self.path
        suffix = path.suffix.lower()
        with self._wrap_decompression_errors(), ExitStack() as stack:
            if suffix == ".zip":
                archive = stack.enter_context(zipfile.ZipFile(path))
                yield stack.enter_context(archive.open(self._get_only_member(archive)))
            else:
                yield stack.enter_context(_DECOMPRESSORS.get(suffix, open)(path, "rb"))

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """Yield the decoded content, with `DECODING_ERROR_MARKER` for undecodable bytes."""
        try:
            codec = codecs.lookup(self.encoding or "utf-8").name
        except LookupError:
            raise SpectralError(
                f"encoding must be the name of a Python codec, got {self.encoding!r}"
            ) from None
        with self.open_bytes() as file:
            yield io.TextIOWrapper(file, "utf-8-sig" if codec == "utf-8" else codec, _ERROR_HANDLER)

    def is_blank(self) -> bool:
        """Return whether the file contains only whitespace."""
        with self.open() as file:
            return not any(chunk.strip() for chunk in iter(lambda: file.read(4096), ""))

    def read(self, hint: str = ENCODING_HINT) -> str:
        """Return the entire text. Undecodable bytes raise an error that ends with `hint`."""
        text = "".join(self.iter_chunks())
        if DECODING_ERROR_MARKER in text or "\0" in text:
            raise self._create_encoding_error(hint)
        return text

    def find_header(
        self, is_header: Callable[[list[str]], bool], separators: Sequence[str] = SEPARATORS
    ) -> Header | None:
        """Return the first line whose cells satisfy `is_header`, or None if there is none.

        Each of `first_lines` is split with each of `separators` in turn.
        """
        for (line_number, line), separator in product(enumerate(self.first_lines, 1), separators):
            cells = split_cells(line, separator)
            if any(cells) and is_header(cells):
                return Header(line_number, separator, cells)
        if DECODING_ERROR_MARKER in self.first_line:
            raise self._create_encoding_error()
        return None

    def iter_chunks(self, skip_count: int = 0, chunk_size: int | None = None) -> Iterator[str]:
        """Yield the text after `skip_count` lines, in chunks that end at a line break.

        Args:
            skip_count: The number of lines to skip.
            chunk_size: The approximate number of characters, by default `CHUNK_SIZE`. A chunk
                grows to twice this size if that keeps a quoted multiline field in one piece.
        """
        chunk_size = chunk_size or CHUNK_SIZE
        with self.open() as file:
            line_number = 1 + len(list(islice(file, skip_count)))
            while chunk := _read_chunk(file, chunk_size):
                self._reject_long_lines(chunk, line_number)
                line_number += chunk.count("\n")
                yield chunk

    def _reject_long_lines(self, chunk: str, first_line_number: int) -> None:
        start = 0
        while len(chunk) - start > MAX_LINE_LENGTH:
            end = chunk.rfind("\n", start, start + MAX_LINE_LENGTH + 1)
            if end < 0:
                line_number = first_line_number + chunk.count("\n", 0, start)
                raise SpectralError(
                    f"{self.path}, line {line_number}: longer than {MAX_LINE_LENGTH:,} characters"
                )
            start = end + 1

    def _create_encoding_error(self, hint: str = ENCODING_HINT) -> SpectralError:
        return SpectralError(f"{self.path} is not {self.encoding or 'utf-8'} text: {hint}")

    def _get_only_member(self, archive: zipfile.ZipFile) -> str:
        names = [name for name in archive.namelist() if not _IGNORED_ZIP_MEMBER.search(name)]
        if len(names) != 1:
            raise SpectralError(
                f"{self.path} must contain exactly one file, got {names[:9]}: extract the archive"
            )
        return names[0]

    @contextmanager
    def _wrap_decompression_errors(self) -> Iterator[None]:
        try:
            yield
        except _DECOMPRESSION_ERRORS as error:
            raise SpectralError(f"{self.path} is truncated or damaged: {error}") from None


def _read_chunk(file: TextIO, chunk_size: int) -> str:
    """Read `chunk_size` characters, and continue to a line break that is outside quotes."""
    pieces = [file.read(chunk_size) + file.readline(MAX_LINE_LENGTH)]
    is_in_quotes = _ends_in_quotes(pieces[0], starts_in_quotes=False)
    extra_size = 0
    while is_in_quotes and extra_size < chunk_size and (line := file.readline(MAX_LINE_LENGTH)):
        pieces.append(line)
        is_in_quotes = _ends_in_quotes(line, starts_in_quotes=True)
        extra_size += len(line)
    return "".join(pieces)


def _ends_in_quotes(text: str, starts_in_quotes: bool) -> bool:
    """Return whether `text` ends inside a quoted field.

    Stray quotes would invert the parity of all later quotes, so the count restarts after the last
    quote that cannot open a field.
    """
    end = text.rfind('"') + 1
    match = _LAST_NON_OPENING_QUOTE.match(text, max(0, end - _QUOTE_SEARCH_LENGTH), end)
    if match:
        return text.count('"', match.end(), end) % 2 == 1
    return starts_in_quotes != (text.count('"', 0, end) % 2 == 1)


def split_cells(line: str, separator: str) -> list[str]:
    """Split a header line into stripped labels. A quoted label may contain `separator`."""
    cells = re.findall(rf'(?: *"([^"]*)" *|(.*?))(?:{re.escape(separator)})', line + separator)
    return [(quoted or unquoted).strip().strip('"') for quoted, unquoted in cells]
