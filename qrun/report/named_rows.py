"""Print a table whose rows start with a name, which is never truncated."""

from rich.cells import cell_len, set_cell_size

from qrun.report.console import get_terminal_width, print_line, stdout_console


def print_named_rows(rows: list[tuple[str, ...]], text_column_count: int) -> None:
    """Print `rows`, of which the first is the header. `text_column_count` text columns follow the name.

    The other columns are right-aligned. If the table is too wide, each name has a line of its own.
    """
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    stacked = sum(widths) + 2 * (len(widths) - 1) > get_terminal_width()
    stdout_console.print()
    for index, (name, *fields) in enumerate(rows):
        metrics = "".join(
            f"  {set_cell_size(field, width) if column < text_column_count else field.rjust(width)}"
            for column, (field, width) in enumerate(zip(fields, widths[1:], strict=True))
        )
        style = "" if index else "bold"
        if stacked:
            print_line((name, style or "cyan"))
        print_line(("" if stacked else set_cell_size(name, widths[0]), style or "cyan"), (metrics, style))
        if not index:
            print_line(
                ("-" if stdout_console.options.ascii_only else "─")
                * (cell_len(metrics) + (0 if stacked else widths[0]))
            )
