"""A temporary, offline DuckDB database."""

import glob
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import psutil

from recbole_spectral.errors import SpectralError


def quote_text(text: object) -> str:
    """Return `text` as an SQL string literal."""
    return "'" + str(text).replace("'", "''") + "'"


def quote_path(path: Path) -> str:
    """Return `path` as an SQL literal that DuckDB's readers do not expand as a pattern."""
    return quote_text(glob.escape(str(path.absolute())))


class Database(ExitStack):
    """A DuckDB database that is deleted when its `with` block ends.

    It connects on first use, because a DataFrame with typed columns needs no query.
    """

    @cached_property
    def directory(self) -> Path:
        """A temporary directory that is deleted with the database."""
        return Path(self.enter_context(TemporaryDirectory()))

    @cached_property
    def connection(self) -> duckdb.DuckDBPyConnection:
        """The connection, which never downloads extensions."""
        settings: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "temp_directory": str(self.directory),
            # DuckDB gets a quarter of the available memory, and spills to disk beyond that.
            "memory_limit": f"{psutil.virtual_memory().available // 4}B",
        }
        connection = self.enter_context(duckdb.connect(config=settings))
        connection.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
        return connection

    def query(self, sql: str) -> list[Any]:
        """Execute `sql` and return all rows."""
        return self.connection.execute(sql).fetchall()

    def query_array(self, sql: str) -> Any:
        """Return the only column of a query as an array, which is masked if it contains NULL."""
        (values,) = self.connection.execute(sql).fetchnumpy().values()
        return values

    @contextmanager
    def wrap_errors(self, source: object) -> Iterator[None]:
        """Convert DuckDB's errors to a `SpectralError` that names `source`."""
        try:
            yield
        except duckdb.Error as error:
            cause = str(error).partition("\n")[0].replace(f"{self.directory}/", "")
            raise SpectralError(f"{source} cannot be read: {cause}") from None
