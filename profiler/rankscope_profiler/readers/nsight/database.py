"""An export, opened read-only. Its tables and columns vary with the version and the capture."""

import contextlib
import sqlite3
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rankscope.core.errors import InputError
from rankscope.core.inputs.reading import InputFile
from rankscope.core.model.tables import Rows


class Database:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        connection.text_factory = lambda raw: raw.decode(errors="surrogateescape")
        connection.execute("PRAGMA trusted_schema = OFF")
        # Only plain tables: a view could run for ever.
        listed = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0"
        self.tables = {name for (name,) in connection.execute(listed)}

    def select(self, table: str, columns: Mapping[str, int | str]) -> Iterator[tuple[Any, ...]]:
        """Each value has the type of its column's default, which stands in for what is missing."""
        if table not in self.tables:
            return iter(())
        present = {row[1] for row in self._connection.execute(f"PRAGMA table_info({table})")}
        values = [
            f"CAST(coalesce({f'[{name}]' if name in present else 'NULL'}, ?) AS "
            f"{'TEXT' if isinstance(default, str) else 'INTEGER'})"
            for name, default in columns.items()
        ]
        query = f"SELECT {', '.join(values)} FROM {table}"
        return self._connection.execute(query, list(columns.values()))

    def numbers(self, table: str, columns: Mapping[str, int]) -> Rows:
        return np.fromiter(self.select(table, columns), [(name, "i8") for name in columns])


@contextlib.contextmanager
def opened(file: InputFile) -> Iterator[Database]:
    with contextlib.ExitStack() as cleanup:
        try:
            path = file.path
            if file.gzipped:
                path = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "export")
                with path.open("wb") as plain:
                    plain.writelines(file.pieces())
            # `immutable` keeps SQLite from leaving a journal or a lock beside the file.
            address = f"{path.resolve().as_uri()}?mode=ro&immutable=1"
            connection = sqlite3.connect(address, uri=True)
            cleanup.callback(connection.close)
            yield Database(connection)
        except (sqlite3.Error, UnicodeDecodeError, MemoryError) as error:
            cause = f"the database is damaged or cut short ({error}); export it again"
            raise InputError(file.name, cause) from error
        except OSError as error:
            raise InputError(file.name, error.strerror or str(error)) from error


def is_export(file: InputFile) -> bool:
    with opened(file) as database:
        return "StringIds" in database.tables
