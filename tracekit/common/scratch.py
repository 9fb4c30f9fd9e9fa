"""Tables that hold what was used lately in memory and the rest on disk, so that memory does not grow with time.

The files are SQLite's temporary ones, which have no name and go with the process however it ends. They are not
enciphered, so where text must not reach the disk, store hashes of it. Python's `hash` of text is SipHash under a random
key that only this process has, unless PYTHONHASHSEED fixes that key.
"""

import sqlite3
import sys
import weakref
from typing import Any, Generic, TypeVar

import msgspec

V = TypeVar("V")

# What a value takes in memory, with its encoded copy: a fixed part, and so many times its encoded size.
_ENTRY_BYTES, _BYTES_PER_ENCODED_BYTE = 250, 4
_PAGE_CACHE_KB = 16 << 10
_FILE_SIZE = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"


class Scratch:
    """Holds about `most_bytes` in memory.

    With `most_disk_bytes` it may forget: the older half in `make_room`, once it has that size, and everything if the
    disk fills, which `problem` then tells of. Without, it forgets nothing, and a full disk raises OSError.
    """

    def __init__(self, most_bytes: int = 128 << 20, most_disk_bytes: int = sys.maxsize) -> None:
        self._most_bytes, self._most_disk_bytes = most_bytes, most_disk_bytes
        self._held_bytes = 0
        self._tables: list[ScratchTable[Any]] = []
        self.files: list[sqlite3.Connection] = []  # the newest first
        self.problem = ""
        weakref.finalize(self, _close_all, self.files)

    def table(self, value_type: type[V]) -> "ScratchTable[V]":
        """A new table, for any type that msgspec can encode. Make them all before the first is used."""
        table = ScratchTable(self, f"t{len(self._tables)}", value_type)
        self._tables.append(table)
        return table

    def close(self) -> None:
        _close_all(self.files)

    def make_room(self) -> None:
        """Call it between two pieces of work, so that what one has found is there until it is done."""
        if len(self.files) > 2:
            self._move_to_disk()  # or values from the oldest file would outlast newer ones
            while len(self.files) > 2:
                self.files.pop().close()

    def count_held(self, encoded: bytes) -> None:
        self._held_bytes += _ENTRY_BYTES + _BYTES_PER_ENCODED_BYTE * len(encoded)
        if self._held_bytes > self._most_bytes:
            self._move_to_disk()

    def _move_to_disk(self) -> None:
        self._held_bytes = 0
        unwritten = [(table.name, table.let_go()) for table in self._tables]
        try:
            with self._file_with_room() as file:
                for name, rows in unwritten:
                    file.executemany(f"REPLACE INTO {name} VALUES (?, ?)", sorted(rows.items()))
        except sqlite3.Error as error:
            self.close()
            self.problem = f"a temporary file could not be written ({error})"
            if self._most_disk_bytes == sys.maxsize:
                raise OSError(0, self.problem) from None

    def _file_with_room(self) -> sqlite3.Connection:
        if self.files and self.files[0].execute(_FILE_SIZE).fetchone()[0] < self._most_disk_bytes // 2:
            return self.files[0]
        file = sqlite3.connect("", check_same_thread=False)
        self.files.insert(0, file)
        file.execute("PRAGMA journal_mode = OFF")
        file.execute(f"PRAGMA cache_size = -{_PAGE_CACHE_KB}")
        for table in self._tables:
            file.execute(f"CREATE TABLE {table.name} (key INTEGER PRIMARY KEY, value BLOB)")
        return file


class ScratchTable(Generic[V]):
    """Values by 64-bit keys. A value is never changed in place: a new one is put instead."""

    def __init__(self, scratch: Scratch, name: str, value_type: type[V]) -> None:
        self.name = name
        self._scratch = scratch
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(value_type).decode
        self._query = f"SELECT value FROM {name} WHERE key = ?"
        self._held: dict[int, V] = {}
        self._unwritten: dict[int, bytes] = {}

    def get(self, key: int | None) -> V | None:
        if key is None:
            return None
        if (value := self._held.get(key)) is not None:
            return value
        for file in self._scratch.files:
            if row := file.execute(self._query, (key,)).fetchone():
                value = self._held[key] = self._decode(row[0])
                self._scratch.count_held(row[0])
                return value
        return None

    def put(self, key: int, value: V) -> None:
        is_new = key not in self._unwritten
        self._held[key] = value
        encoded = self._unwritten[key] = self._encode(value)
        if is_new:
            self._scratch.count_held(encoded)

    def let_go(self) -> dict[int, bytes]:
        """Empties the table's memory, and gives what the disk does not have yet."""
        unwritten, self._unwritten, self._held = self._unwritten, {}, {}
        return unwritten


def _close_all(files: list[sqlite3.Connection]) -> None:
    while files:
        files.pop().close()
