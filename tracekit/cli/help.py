"""Help in plain sections. Typer's boxes cut option names short in a narrow terminal, and show flags as <bool>."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperGroup


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.allow_extra_args = "--header" in args  # or the parser would repeat them, and they may be its key
        if super().parse_args(ctx, args) and not ctx.resilient_parsing:
            ctx.fail("Too many arguments. Put each --header in quotes, like 'X-Team: search'.")
        return []

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows = (
            ("Arguments", param, (param.display_name_raw, param.help or ""))
            if isinstance(param, TyperArgument)
            else ("Options", param, param.get_help_record(ctx))
            for param in self.get_params(ctx)
        )
        _write_sections(formatter, rows)


class CommandGroup(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        rows = (
            ("Commands", command, (name, (command.help or "").partition("\n")[0]))
            for name, command in self.commands.items()
        )
        _write_sections(formatter, rows)


def _write_sections(formatter: Any, rows: Iterable[tuple[str, Any, tuple[str, str] | None]]) -> None:
    """Each row goes under the panel that its option or command names, or else under the title given."""
    sections = defaultdict(list)
    for title, owner, row in rows:
        sections[owner.rich_help_panel or title].append(row)
    for title, section in sections.items():
        with formatter.section(title):
            formatter.write_dl(section, col_max=formatter.width // 3)
