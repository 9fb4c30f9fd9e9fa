"""Turns a journal into a trace, a batch at a time."""

from collections.abc import Mapping
from pathlib import Path

from tracekit.content.anonymous import allowed
from tracekit.link.journal import Journal
from tracekit.trace.write import write_batches


def seal(journal_path: Path, path: Path, origin: Mapping[str, object], *, has_text: bool) -> bool:
    """Returns False, and writes nothing, if no request had finished."""
    with journal_path.open("rb") as file:
        journal = Journal(file, str(journal_path))
        if journal.links.is_empty():
            return False
        batches = journal.batches() if has_text else allowed(journal.batches(), journal.links["id"].to_numpy())
        write_batches(batches, path, origin, has_text=has_text)
    return True
