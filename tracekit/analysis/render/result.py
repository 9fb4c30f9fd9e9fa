"""What an analysis returns: figures for programs, and a view for people."""

from dataclasses import dataclass
from typing import Any

import orjson

from tracekit.analysis.render.view import View, to_markdown, to_text


@dataclass(frozen=True, repr=False)
class Result:
    figures: Any  # each kind of result narrows this to its own TypedDict
    view: View

    def to_json(self) -> str:
        return orjson.dumps(self.figures, option=orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY).decode()

    def to_dict(self) -> dict[str, Any]:
        """The object that --json prints."""
        return dict(orjson.loads(self.to_json()))

    def to_markdown(self) -> str:
        return to_markdown(self.view)

    def __repr__(self) -> str:
        return to_text(self.view)
