"""`qrun cache`: show or clear the on-disk cache."""

from typing import Annotated

from typer import Option

from qrun.cli.options import JsonFlag
from qrun.jit import code_cache
from qrun.report.console import format_quantity, print_line, print_note
from qrun.report.json import print_json
from qrun.report.units import format_bytes

EXAMPLES = ("qrun cache", "qrun cache --clear")


def run_command(
    clear: Annotated[bool, Option("--clear", help="Delete every entry.")] = False, as_json: JsonFlag = False
) -> None:
    """Show or clear the cache of machine code, graphs and plans. QRUN_CACHE_DIR sets its location."""
    removed_count = code_cache.clear_entries() if clear else 0
    status = code_cache.get_status()
    if as_json:
        print_json({**status._asdict(), "removed_count": removed_count})
        return
    print_line((str(status.directory), "bold"))
    if clear:
        print_line(f"Removed {format_quantity(removed_count, 'file')}.")
    size = format_bytes(status.byte_count) if status.byte_count else "0 B"
    limit = format_bytes(status.max_byte_count)
    print_line(f"{format_quantity(status.entry_count, 'file')}, {size} of at most {limit}")
    if not status.is_enabled:
        print_note(
            "qrun runs without the cache, because this directory cannot be created or other users can write "
            "to it. Set QRUN_CACHE_DIR to a private directory."
        )
