"""Distinguish quoted CSV fields from stray quotes, and escape the stray quotes for DuckDB.

A stray quote is a literal character that the writer did not escape, as in `7" single`. DuckDB
would read the rows after it as part of one field, or lose them. A quote is stray unless it starts
a field and its closing quote ends one.

Two stray quotes on different lines can look like one multiline field. The parser selects the
interpretation in which the rows have as many fields as the header. If both or neither do, it
follows the other quotes of the file, which show whether its writer escapes quotes. If there are no
such quotes, or they contradict each other, the file is rejected.
"""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from itertools import islice

from recbole_spectral.errors import SpectralError
from recbole_spectral.io.text_files import Header, TextFile

# A field's text as (quoted, unquoted). The first element includes the enclosing quotes. At least
# one of the two is empty.
type _Field = tuple[str, str]


class _Quoting(Enum):
    FIELD = auto()  # The quotes enclose a field.
    STRAY = auto()  # The quotes are literal characters, and the first line is a row.
    AMBIGUOUS = auto()


@dataclass(slots=True)
class _Record:
    """The lines that form one row if each matching pair of quotes encloses a field.

    `start` and `end` are the character offsets of `text` in its chunk.
    """

    start: int
    end: int
    text: str
    fields: list[_Field]


class _QuoteParser:
    """Parses the quotes in chunks of text, given the separator and the number of columns."""

    def __init__(self, header: Header) -> None:
        self.separator = header.separator
        self.column_count = len(header.cells)
        separator = re.escape(header.separator)
        separator_start = re.escape(header.separator[0])
        padding = "" if header.separator == " " else " *"
        single_line_character = r'[^"\t\n]' if header.separator == "\t" else r'[^"\n]'
        opening_quote = rf'(?<![^{separator_start}\n])"'
        closing_quote = rf'"(?![^{separator_start}\n])'

        def build_field_pattern(character: str) -> str:
            quoted = rf'{padding}("(?:{character}++|"")*+"){padding}(?={separator}|\n|\Z)'
            return rf"(?:{quoted}|((?:[^{separator_start}\n]++|(?!{separator}).)*+))"

        field = build_field_pattern('[^"]')
        self._record = re.compile(f"{field}(?:{separator}{field})*")
        self._field = re.compile(field + separator)
        self._single_line_field = re.compile(build_field_pattern(single_line_character) + separator)
        # Matches text in which every quote belongs to a well-formed, single-line quoted field.
        self._regular_text = re.compile(
            rf'(?:[^"]*+{opening_quote}(?:{single_line_character}++|"")*+{closing_quote})*+[^"]*+'
        )
        self.field_with_escaped_quote = re.compile(
            rf'{opening_quote}(?:[^"\n]*+"")++[^"\n]*+{closing_quote}'
        )

    def find_irregular_record(self, chunk: str, position: int) -> _Record | None:
        """Return the next record with a quote that does not enclose a single-line field."""
        quote_index = _get_match_end(self._regular_text, chunk, position)
        if quote_index == len(chunk):
            return None
        start = chunk.rfind("\n", 0, quote_index) + 1
        end = _get_match_end(self._record, chunk, start)
        text = chunk[start:end]
        return _Record(start, end, text, self._field.findall(text + self.separator))

    def split_line(self, line: str) -> list[_Field]:
        """Split one line into fields. A quote without a closing quote there is stray."""
        return self._single_line_field.findall(line + self.separator)

    def infer_quoting(self, record: _Record) -> _Quoting:
        """Select the interpretation whose field counts match the header."""
        extra_fields = record.fields[self.column_count :]
        is_one_row = len(record.fields) >= self.column_count and not any(
            quoted.strip('" ') or unquoted.strip() for quoted, unquoted in extra_fields
        )
        # Most TSV writers never quote, so a tab between two quotes is probably a separator.
        has_quoted_tab = self.separator == "\t" and record.text.count("\t") >= len(record.fields)
        if "\n" not in record.text:
            return _Quoting.STRAY if has_quoted_tab and not is_one_row else _Quoting.FIELD
        complete_line_count = sum(
            line.count(self.separator) >= self.column_count - 1 for line in record.text.split("\n")
        )
        is_several_rows = has_quoted_tab or complete_line_count >= 2
        if is_one_row == is_several_rows:
            return _Quoting.AMBIGUOUS
        return _Quoting.FIELD if is_one_row else _Quoting.STRAY


def _get_match_end(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def _escape_field(field: _Field) -> str:
    """Return a field as standard CSV: one with a stray quote is quoted, and the quote doubled."""
    quoted, unquoted = field
    if '"' in unquoted:
        return '"' + unquoted.replace('"', '""') + '"'
    return quoted or unquoted


class CsvRows:
    """The rows of a delimited text file below its header."""

    def __init__(self, file: TextFile, header: Header) -> None:
        self._file = file
        self._header = header
        self._parser = _QuoteParser(header)

    def iter_chunks(self) -> Iterator[str]:
        """Yield the rows as standard CSV, in which every stray quote is escaped.

        Raises:
            SpectralError: If two quotes may enclose a multiline field or be stray quotes.
        """
        for index, chunk in enumerate(self._file.iter_chunks(self._header.skip_count)):
            yield self._escape_stray_quotes(chunk, index) if '"' in chunk else chunk

    def locate_row(self, row_index: int) -> str:
        """Return "line N" for the start of a row. As in DuckDB, an empty line is not a row."""
        line_number = self._header.skip_count
        row_count = 0
        for chunk in self.iter_chunks():
            is_in_quotes = False
            for line in io.StringIO(chunk):
                line_number += 1
                row_count += not is_in_quotes and line != "\n"
                if row_count > row_index:
                    return f"line {line_number}"
                is_in_quotes ^= line.count('"') % 2 == 1
        return f"line {line_number}"

    def _escape_stray_quotes(self, chunk: str, chunk_index: int) -> str:
        pieces = []
        position = 0
        while record := self._parser.find_irregular_record(chunk, position):
            pieces.append(chunk[position : record.start])
            quoting = self._parser.infer_quoting(record)
            if quoting is _Quoting.AMBIGUOUS:
                quoting = self._file_quoting
            if quoting is _Quoting.AMBIGUOUS:
                raise self._create_ambiguity_error(chunk_index, chunk[: record.start])
            fields = record.fields
            position = record.end
            if quoting is _Quoting.STRAY:
                first_line = record.text.partition("\n")[0]
                fields = self._parser.split_line(first_line)
                position = record.start + len(first_line)
            pieces.append(self._header.separator.join(map(_escape_field, fields)))
        return "".join(pieces) + chunk[position:]

    @cached_property
    def _file_quoting(self) -> _Quoting:
        """The interpretation of ambiguous records, from the other quotes in the entire file."""
        # pandas wrote this CSV from a spreadsheet, and it escapes every quote.
        if self._file.content_path:
            return _Quoting.FIELD
        evidence = set()
        skip_count = self._header.skip_count
        if skip_count and self._file.first_lines[skip_count - 1].startswith('"'):
            evidence.add(_Quoting.FIELD)
        for chunk in self._file.iter_chunks(skip_count):
            if self._parser.field_with_escaped_quote.search(chunk):
                evidence.add(_Quoting.FIELD)
            position = 0
            while record := self._parser.find_irregular_record(chunk, position):
                position = record.end
                quoting = self._parser.infer_quoting(record)
                if quoting is _Quoting.FIELD and "\n" in record.text:
                    evidence.add(_Quoting.FIELD)
                if quoting is _Quoting.STRAY or any(
                    '"' in unquoted for _, unquoted in record.fields
                ):
                    evidence.add(_Quoting.STRAY)
        return evidence.pop() if len(evidence) == 1 else _Quoting.AMBIGUOUS

    def _create_ambiguity_error(self, chunk_index: int, preceding_text: str) -> SpectralError:
        """Return an error for the record that follows `preceding_text` in its chunk."""
        skip_count = self._header.skip_count
        earlier_chunks = islice(self._file.iter_chunks(skip_count), chunk_index)
        line_count = sum(chunk.count("\n") for chunk in earlier_chunks) + preceding_text.count("\n")
        return SpectralError(
            f"{self._file.path}, line {skip_count + line_count + 1}: "
            "a quote may start a multiline field or be a literal character. If it starts a field, "
            "enclose the header's labels in quotes, which shows that the file uses CSV quoting. "
            'If it is a literal character, quote its field and double it: "7"" single"'
        )
