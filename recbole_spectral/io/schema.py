"""The options with which a log is read, and the schema that reading it resolves."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from recbole_spectral.errors import SpectralError

ID_ROLES = ("user", "item")
ROLES = (*ID_ROLES, "rating", "time", "weight")
SCHEMA_FILE_NAME = "_input_schema.json"  # Directory sources skip names that start with "_".


@dataclass(frozen=True)
class ReadOptions:
    """The user's explicit arguments. A column is a label or a 1-based position.

    An option that is None takes its value from the stored `InputSchema`. If a role has no label
    there either, its column is found by the names in `columns.COMMON_NAMES`. `time=False` ignores
    timestamps, and `where=""` disables a stored condition.
    """

    user: Hashable = None
    item: Hashable = None
    rating: Hashable = None
    time: Hashable = None
    weight: Hashable = None
    where: str | None = None
    time_format: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    item_lists: bool = False

    @property
    def requests_time(self) -> bool:
        """Whether the user explicitly asked for timestamps."""
        return bool(self.time_format) or (self.time is not None and self.time is not False)

    def list_explicit_names(self) -> list[str]:
        """Return the names of the options that are neither their default nor ""."""
        return [
            option.name
            for option in fields(self)
            if getattr(self, option.name) not in (option.default, "")
        ]


@dataclass(frozen=True)
class InputSchema:
    """How a log was read. Later logs of the same model are read the same way.

    The time unit and the zero padding of IDs are not fields: new rows are validated against the
    model's own timestamps and IDs, which checkpoints of every format contain.

    Attributes:
        user: The label of the user column, or None if it was never resolved. Likewise `item`,
            `rating`, `time` and `weight`. "column N" is a position in a file without a header.
        time_of_day: The label of a column whose time of day is added to `time`.
        where: The SQL condition that selected the rows.
        time_format: A strptime format, "ISO8601", "number" (values that are used unchanged) or
            "spreadsheet" (days since 1899-12-30).
        encoding: The text encoding that the user specified.
        sheet: The sheet of a workbook that the user specified.
        item_lists: Whether the log had a user and a list of items on each line.
    """

    user: str | None = None
    item: str | None = None
    rating: str | None = None
    time: str | None = None
    time_of_day: str | None = None
    weight: str | None = None
    where: str | None = None
    time_format: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    item_lists: bool = False

    @classmethod
    def from_dict(cls, values: object, source: object) -> "InputSchema":
        """Validate stored `values`; `source` names their file in an error."""
        try:
            return TypeAdapter(cls).validate_python(values)
        except ValidationError as error:
            cause = error.errors()[0]["msg"]
            raise SpectralError(f"{source} has an invalid input schema: {cause}") from None

    def to_dict(self) -> dict[str, str | bool | None]:
        """Return the fields as plain data for a checkpoint."""
        return asdict(self)


@dataclass(frozen=True)
class LogRequest:
    """What a caller needs from a log.

    Attributes:
        options: The user's explicit arguments.
        schema: The schema of the earlier logs of the same model.
        roles: The roles to read. A role without an explicit or stored label is read only if a
            column has one of its common names.
        required_roles: The roles that must have a column.
        filter_columns: The columns that `val_interval` filters, by their name there. The value is
            True to parse the column as numbers, and False to parse it as IDs.
        is_schema_optional: Ignore a stored label, a term of the stored `where` or a filter whose
            column is not in the log, instead of raising an error.
        allow_missing_times: Return NaN for a missing timestamp instead of raising an error.
    """

    options: ReadOptions = field(default_factory=ReadOptions)
    schema: InputSchema = field(default_factory=InputSchema)
    roles: Sequence[str] = ROLES
    required_roles: Sequence[str] = ID_ROLES
    filter_columns: Mapping[str, bool] = field(default_factory=dict)
    is_schema_optional: bool = False
    allow_missing_times: bool = False

    def resolve_option(self, name: str) -> Hashable:
        """Return the explicit value of a role or of `where`, or else the stored one."""
        explicit = getattr(self.options, name)
        return getattr(self.schema, name) if explicit is None else explicit


@dataclass(frozen=True)
class SchemaRecord:
    """The file in which `convert` records a dataset's schema.

    Attributes:
        file_sizes: The size of each atomic file by name. If one differs, another program has
            replaced the file, and `schema` does not describe it.
    """

    schema: InputSchema
    file_sizes: dict[str, int]

    def to_json(self) -> bytes:
        """Return the content of the file `SCHEMA_FILE_NAME`."""
        return TypeAdapter(SchemaRecord).dump_json(self, indent=2) + b"\n"


def read_dataset_schema(atomic_file: Path) -> InputSchema | None:
    """Return the schema that `convert` recorded for `atomic_file`.

    Return None if there is no record, or if the file's size has changed since it was recorded.
    """
    path = atomic_file.with_name(SCHEMA_FILE_NAME)
    if not (path.is_file() and atomic_file.is_file()):
        return None
    try:
        record = TypeAdapter(SchemaRecord).validate_json(path.read_bytes())
    except ValidationError:
        raise SpectralError(f"{path} is damaged: convert the log again, or delete it") from None
    is_current = record.file_sizes.get(atomic_file.name) == atomic_file.stat().st_size
    return record.schema if is_current else None
