"""Tables that grow as results come in, and the same rows as JSON."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class Report:
    def __init__(self, device: str, path: Path | None = None) -> None:
        self.device, self.path = device, path
        self.tables: dict[str, list[dict[str, Any]]] = {}
        self.failures: list[str] = []
        self._rows: list[dict[str, Any]] = []
        self._columns: dict[str, tuple[str, str]] = {}

    def table(self, name: str, title: str, columns: dict[str, tuple[str, str]]) -> None:
        """Starts a table. A column has an alignment and width, such as ">8", and a format, such as ".2f"."""
        self._rows = self.tables.setdefault(name, [])
        self._columns = columns
        print(f"\n{title}")
        print(" ".join(format(column, place) for column, (place, _) in columns.items()), flush=True)

    def row(self, **values: Any) -> None:
        """A value with no column goes to the JSON alone."""
        self._rows.append(values)
        cells = (
            format("-" if values.get(column) is None else format(values[column], style), place)
            for column, (place, style) in self._columns.items()
        )
        print(" ".join(cells), flush=True)
        self._save()

    @contextlib.contextmanager
    def attempt(self, label: str, *, essential: bool = True) -> Iterator[None]:
        """An error in the block is reported, and the run goes on. An `essential` one makes it fail in the end."""
        try:
            yield
        except Exception as error:
            message = f"{label}: {type(error).__name__}: {str(error)[: 2000 if essential else 100]}"
            print(f"  {'FAILED' if essential else 'left out'} {message}", flush=True)
            if essential:
                self.failures.append(message)
                self._save()

    def _save(self) -> None:
        """After every row, so that an interrupted run keeps what it measured."""
        if self.path:
            self.path.write_text(
                json.dumps({"device": self.device, **self.tables, "failures": self.failures}, indent=1)
            )
