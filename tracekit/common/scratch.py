"""Tables that keep what was used lately in memory and the rest on disk, so that memory does not grow with time.

The files are SQLite's temporary ones, which have no name and go with the process however it ends. Values may hold
users' text, so they are enciphered with a key that is never stored.
"""

import hashlib
import pickle
import secrets
import sqlite3
from collections.abc import Callable
from itertools import count
from typing import Any, Generic, TypeVar

V = TypeVar("V")

_NONCE_BYTES = 8


class Scratch:
    """Holds about `most_bytes` in memory after each `settle`. At `most_disk_bytes`, it forgets the older half."""

    def __init__(self, most_bytes: int = 1 << 30, most_disk_bytes: int = 1 << 30) -> None:
        self._most_bytes, self._most_disk_bytes = most_bytes, most_disk_bytes
        self._key, self._nonces = secrets.token_bytes(32), count()
        self.tables: list[ScratchTable[Any]] = []
        self.files: list[sqlite3.Connection] = []  # the newer first
        self.recent_bytes = 0

    def settle(self) -> None:
        """Moves what has not been used lately to the disk. After an OSError, all that was there is forgotten."""
        if self.recent_bytes < self._most_bytes // 2:
            return
        self.recent_bytes, leaving = 0, [table.age() for table in self.tables]
        try:
            for number, values in enumerate(leaving):
                if values:
                    with self._file_with_room() as file:
                        rows = ((key, self._sealed(values[key])) for key in sorted(values))
                        file.executemany(f"REPLACE INTO t{number} VALUES (?, ?)", rows)
        except sqlite3.Error as error:
            self.close()
            raise OSError(0, f"a temporary file could not be written ({error})") from None

    def close(self) -> None:
        while self.files:
            self.files.pop().close()

    def opened(self, sealed: bytes) -> Any:
        return pickle.loads(self._ciphered(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:]))

    def _sealed(self, value: object) -> bytes:
        nonce = next(self._nonces).to_bytes(_NONCE_BYTES)
        return nonce + self._ciphered(nonce, pickle.dumps(value))

    def _ciphered(self, nonce: bytes, data: bytes) -> bytes:
        stream = hashlib.shake_128(self._key + nonce).digest(len(data))
        return (int.from_bytes(data) ^ int.from_bytes(stream)).to_bytes(len(data))

    def _file_with_room(self) -> sqlite3.Connection:
        size = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        if not self.files or self.files[0].execute(size).fetchone()[0] >= self._most_disk_bytes // 2:
            if len(self.files) == 2:
                self.files.pop().close()
            self.files.insert(0, sqlite3.connect("", check_same_thread=False))
            self.files[0].execute("PRAGMA journal_mode = OFF")
            for number in range(len(self.tables)):
                self.files[0].execute(f"CREATE TABLE t{number} (key INTEGER PRIMARY KEY, value BLOB)")
        return self.files[0]


class ScratchTable(Generic[V]):
    """Values by a 64-bit key that gives nothing away. One that is changed must be put again.

    `weigh` gives a value's rough size in memory. A value that shares much with another goes to the disk without
    it: `split` gives that one's key and the rest, and `join` undoes this.
    """

    def __init__(
        self,
        scratch: Scratch,
        weigh: Callable[[V], int],
        split: Callable[[V], tuple[int | None, Any]] = lambda value: (None, value),
        join: Callable[[V | None, Any], V] = lambda _, rest: rest,
    ) -> None:
        self._scratch, self._weigh, self._split, self._join = scratch, weigh, split, join
        self._query = f"SELECT value FROM t{len(scratch.tables)} WHERE key = ?"
        self._recent: dict[int, V] = {}
        self._older: dict[int, V] = {}
        self._on_disk: set[int] = set()  # of those two, the ones that need not be written again
        scratch.tables.append(self)

    def get(self, key: int | None) -> V | None:
        if key is None:
            return None
        if (value := self._recent.get(key)) is None and (self._older or self._scratch.files):
            return self._fetch(key)
        return value

    def put(self, key: int, value: V) -> None:
        if key not in self._recent:
            self._older.pop(key, None)
            self._scratch.recent_bytes += self._weigh(value)
        self._recent[key] = value
        self._on_disk.discard(key)

    def age(self) -> dict[int, object]:
        """Lets go of the older values, and gives those that the disk lacks."""
        leaving, self._older, self._recent = self._older, self._recent, {}
        unwritten = leaving.keys() - self._on_disk
        self._on_disk &= self._older.keys()
        return {key: self._split(leaving[key]) for key in unwritten}

    def _fetch(self, wanted: int) -> V | None:
        """Brings back a value, and first those that it builds on. It is forgotten if any of them is."""
        key: int | None = wanted
        value, parts = None, []
        while key is not None and (value := self._recent.get(key, self._older.get(key))) is None:
            for file in self._scratch.files:
                if row := file.execute(self._query, (key,)).fetchone():
                    break
            else:
                return None
            base, rest = self._scratch.opened(row[0])
            parts.append((key, rest, file is self._scratch.files[0]))
            key = base
        if not parts and value is not None:
            self._keep(wanted, value, is_on_disk=wanted in self._on_disk)
        for key, rest, is_in_newer_file in reversed(parts):
            self._keep(key, value := self._join(value, rest), is_on_disk=is_in_newer_file)
        return value

    def _keep(self, key: int, value: V, *, is_on_disk: bool) -> None:
        self.put(key, value)
        if is_on_disk:
            self._on_disk.add(key)
