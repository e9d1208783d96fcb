"""How a table's text was written, kept so that a later file can be read like it."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

import pyarrow as pa


@dataclass(frozen=True)
class Dialect:
    """A table's separator, decimal sign, encoding and quoting. None where not given or proven."""

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    quotes: bool | None = None

    def decimal_beside(self, delimiter: str | None) -> str | None:
        """The decimal sign to assume in a later file that is separated by `delimiter`."""
        # Another separator means another writer, but only a comma rules out decimal commas.
        kept = delimiter == self.delimiter or (self.decimal == "," and delimiter not in (",", None))
        return self.decimal if kept else None


def noted(schema: pa.Schema, dialect: Dialect, parsed: list[str]) -> pa.Schema:
    notes = {"dialect": dataclasses.asdict(dialect), "parsed": parsed}
    return schema.with_metadata({"elastic": json.dumps(notes)})


def notes_of(schema: pa.Schema) -> dict[str, Any]:
    return json.loads((schema.metadata or {}).get(b"elastic", '{"dialect": {}, "parsed": []}'))
