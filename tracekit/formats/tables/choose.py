"""Finds a table's header, and chooses the formula for each field."""

import re
from collections.abc import Mapping, Sequence

from tracekit.common.errors import InputError
from tracekit.formats.ingest.source import Source
from tracekit.formats.tables.fields import TEXTS
from tracekit.formats.tables.formulas import Formula, find_formula
from tracekit.formats.tables.table import Header, headers
from tracekit.wire.tokens import leaves_out_cache, names_of

Names = Mapping[str, Sequence[str]]
"""For each field, the formulas to try in turn."""

_MOST_LISTED = 40


def choose_formulas(source: Source, names: Names, required: Sequence[str]) -> tuple[Header, dict[str, Formula]]:
    """The header is the line that names the most fields. The user's --column comes before `names`."""
    asked = source.options.columns
    names = {field: known for field, known in names.items() if field not in asked}
    names |= {field: [text] for field, text in asked.items() if text}

    def rank(header: Header) -> tuple[int, int]:
        return len(_matches(header, names, asked, required)), len(header.keys)

    header = max(headers(source), key=rank, default=Header({}))
    found = _matches(header, names, asked, required)
    if not required:
        _add_cache_counts(header, found, asked)

    needs_length = not any(field in found for field in TEXTS)
    for needed in (*asked, *required, "arrival", *(["input_tokens"] if needs_length else [])):
        if needed not in found and needed in names:
            what = repr(names[needed][0]) if needed in asked or required else f"for {needed}"
            raise missing_column(source, header, f"{what}. Name it with --column {needed}=NAME")
    stripped = [name.strip() for name in header.keys]
    for field, formula in found.items():
        is_ambiguous = len(header.find(names[field][0])) > 1 if field in names else False
        if is_ambiguous or any(stripped.count(column.strip()) > 1 for column in formula.columns):
            raise source.error(f"has two columns named {formula.text!r}. Rename one.")
    if "parent" in found and "id" not in found:
        raise source.error("has parents but no ids for them to name. Give --column id=NAME.")
    return header, found


def missing_column(source: Source, header: Header, what: str) -> InputError:
    listed = ", ".join(name.strip()[:40] for name in list(header.keys)[:_MOST_LISTED]) or "none"
    nested = ""
    if lists := [name for name, value in source.first.items() if isinstance(value, list) and _holds_objects(value)]:
        nested = f"\nIf the requests are the items of a list, name it: --rows {lists[0]}"
    return source.error(f"has no column {what}.\nIts columns: {listed}.{nested}")


def _holds_objects(values: list[object]) -> bool:
    return bool(values) and isinstance(values[0], dict)


def _matches(header: Header, names: Names, asked: Mapping[str, str], required: Sequence[str]) -> dict[str, Formula]:
    found = {}
    for field, known in names.items():
        is_stated = field in asked or (required and field not in required)  # by the user, or by a known format
        for formula in filter(None, (find_formula(header, text) for text in known)):
            if is_stated or not formula.reaches_inside:
                found[field] = formula
                break
    # A column that the user gave to one field is not also found for another.
    taken = {formula.text for field, formula in found.items() if field in asked}
    return {field: formula for field, formula in found.items() if field in asked or formula.text not in taken}


def _add_cache_counts(header: Header, found: dict[str, Formula], asked: Mapping[str, str]) -> None:
    """Takes the cache's counts that stand beside the prompt's, and adds them to a count that leaves them out."""
    if "input_tokens" not in found or not found["input_tokens"].columns:
        return
    own = found["input_tokens"].columns[0]
    beside, dot, name = own.rpartition(".")

    def siblings(what: str) -> dict[str, str]:
        """The first count of that kind beside the prompt's, by its usual name."""
        return dict([(known, column) for known in names_of(what) for column in header.find(beside + dot + known)][:1])

    reads, writes = siblings("cached"), siblings("cache_written")
    if reads and "cached_tokens" not in {*found, *asked} and (formula := find_formula(header, *reads.values())):
        found["cached_tokens"] = formula
    if "input_tokens" not in asked and leaves_out_cache([name.strip(), *reads, *writes]):
        total = " + ".join(map(_quoted, [own, *reads.values(), *writes.values()]))
        found["input_tokens"] = find_formula(header, total) or found["input_tokens"]


def _quoted(column: str) -> str:
    return column if re.fullmatch(r"[A-Za-z_][\w.]*", column) else f'"{column}"'
