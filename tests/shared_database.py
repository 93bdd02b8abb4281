"""One DuckDB instance for many connections: starting one takes a fifth of a run on toy data."""

from secrets import token_hex

from duckdb import connect


class SharedDatabase:
    """A replacement for `duckdb.connect` that gives each connection its own empty schema."""

    def __init__(self):
        self.instance = None
        self.schemas = []

    def _can_read_files(self):
        """Return whether the instance has file access, which a `where` filter disables for good."""
        query = "SELECT current_setting('enable_external_access')"
        return self.instance.execute(query).fetchall()[0][0]

    def connect(self, config):
        if self.instance is None or not self._can_read_files():
            self.instance = connect(config=config)
            self.schemas.clear()
        schema = f"schema_{token_hex(8)}"
        self.schemas.append(schema)
        return self.instance.cursor().execute(f"CREATE SCHEMA {schema}; USE {schema}")

    def drop_schemas(self):
        while self.schemas:
            self.instance.execute(f"DROP SCHEMA {self.schemas.pop()} CASCADE")
