"""Help that groups a command's options as the manual does."""

import click

SECTIONS = {
    "Rule": "kaiming scheme rnd_type factor_type magnitude fan_rule seed calibrate zero_residual jitter",
    "Stand-ins": "like_source compressible anonymize",
    "Slopes": "prelu slope channel_shared",
    "Retraining": "batchnorm classes forget_bias weights partial",
    "Choice": "only keep op_types learned without_data",
    "Checks": "against require_fresh tolerance time",
    "Running": "device input_shapes inputs verify",
    "Output": "",  # and all that no other lists
}
NAME_WIDTH = 22  # A longer option has its text on the next line.
_TITLES = {name: title for title, names in SECTIONS.items() for name in names.split()}


class Sectioned(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows: dict[str, list[tuple[str, str]]] = {title: [] for title in SECTIONS}
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (row := option.get_help_record(ctx)):
                rows[_TITLES.get(str(option.name), "Output")].append(row)
        for title in filter(rows.get, rows):
            with formatter.section(title):
                formatter.write_dl(rows[title], col_max=NAME_WIDTH)
