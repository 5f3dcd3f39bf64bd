"""Help that groups a command's options as the manual does."""

from typing import Any

import click

SECTIONS = ("Rule", "Stand-ins", "Slopes", "Retraining", "Choice", "Checks", "Running", "Output")
NAME_WIDTH = 22  # A longer option has its text on the next line.


class SectionedOption(click.Option):
    def __init__(self, *arguments: Any, section: str, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.section = section


class Sectioned(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows: dict[str, list[tuple[str, str]]] = {title: [] for title in SECTIONS}
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (row := option.get_help_record(ctx)):
                section = option.section if isinstance(option, SectionedOption) else SECTIONS[-1]
                rows[section].append(row)
        for title in filter(rows.get, rows):
            with formatter.section(title):
                formatter.write_dl(rows[title], col_max=NAME_WIDTH)
