"""Outputs that never destroy anything: refused early, held by one command, and whole or absent."""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tracekit.common.errors import InputError, TracekitError, require_utf8

StrPath = str | os.PathLike[str]


@contextmanager
def claim(
    output: StrPath, *, force: bool, ours: Callable[[Path], bool], inputs: Iterable[StrPath] = (), option: str = "-o"
) -> Iterator[Path]:
    """Hold the name of an output for the length of a job. `ours` tells whether tracekit wrote what is there now."""
    path = Path(output)
    require_utf8(path, f"The name {path}")
    real = path.resolve()
    for source in map(Path, inputs):
        if source.resolve().is_relative_to(real) or (real.exists() and source.exists() and real.samefile(source)):
            raise InputError(f"{path} would replace the input {source}. Name another output with {option}.")
    if real.is_dir() and Path.cwd().is_relative_to(real):
        raise InputError(f"{path} holds the working folder, so it stays. Name another output with {option}.")
    lock = _hidden(real, "lock")
    try:
        real.parent.mkdir(parents=True, exist_ok=True)
        held = lock.open("a")
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Name another output with {option}.") from None
    with held:
        try:
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The holder unlinks its lock as it ends, and a lock on that file guards nothing.
            taken = not os.path.samestat(os.fstat(held.fileno()), lock.stat())
        except (BlockingIOError, FileNotFoundError):
            taken = True
        if taken or (real.is_dir() and _is_claimed(real.parent)):  # as is a run of a sweep that is under way
            raise InputError(f"{path} is being written by another tracekit command. Name another output with {option}.")
        try:
            _clear_partial(real)
            if os.path.lexists(path) and (path.is_symlink() or not ours(path)):
                raise InputError(
                    f"{path} exists and is not all tracekit's own, so it stays. Name another with {option}."
                )
            if path.exists() and not force:
                raise InputError(f"{path} already exists. Name another output with -o, or replace it with --force.")
            yield path
        finally:
            lock.unlink(missing_ok=True)


@contextmanager
def whole_file(path: Path, *, private: bool = False) -> Iterator[Path]:
    """A hidden file to write, which takes the name `path` once complete. Only its owner can read a private one."""
    partial = _hidden(path, "partial")
    try:
        partial.unlink(missing_ok=True)
        partial.touch(0o600 if private else 0o666, exist_ok=False)
        yield partial
        partial.replace(path)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise TracekitError(f"{path} could not be written: {reason}.") from None
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """A hidden folder to fill, for its owner only. It then takes the name `path`, and what had that name is removed."""
    partial = _hidden(path, "partial")
    try:
        _clear_partial(path)
        partial.mkdir()
        (partial / "new").mkdir(0o700)
        yield partial / "new"
        if path.exists():
            path.rename(partial / "old")  # since a folder that is half removed could pass for whole
        (partial / "new").rename(path)
    finally:
        _clear_partial(path)


def _clear_partial(path: Path) -> None:
    """Remove what a command left as it was stopped. A folder that had not yet been replaced comes back."""
    partial = _hidden(path, "partial")
    new, old = partial / "new", partial / "old"
    if new.exists() and old.exists() and not path.exists():
        old.rename(path)
    for folder in (old, new):
        shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        partial.rmdir() if partial.is_dir() else partial.unlink()


def _is_claimed(path: Path) -> bool:
    with suppress(OSError), _hidden(path, "lock").open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _hidden(path: Path, suffix: str) -> Path:
    return path.parent / f".{path.name}.{suffix}"
