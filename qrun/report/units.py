"""Format counts, sizes and times with about three digits, for narrow columns."""


def format_count(value: float | None) -> str:
    """Return `value` with an SI prefix, such as "4.09G"."""
    return _format_scaled(value, ("", "k", "M", "G", "T"))


def format_bytes(value: int) -> str:
    """Return `value` in decimal units, such as "25.6 MB"."""
    return _format_scaled(value, (" B", " kB", " MB", " GB", " TB"))


def format_milliseconds(value: float) -> str:
    return f"{value:,.{3 if value < 10 else 1}f}" if value else "-"


def format_rate(value: float | None) -> str:
    return f"{value:,.{2 if value < 10 else 0}f}" if value else "-"


def format_fraction(value: float) -> str:
    return f"{value:.1%}" if value else "-"


def format_percent(fraction: float) -> str:
    """Return `fraction` as a percentage with two decimals, or more if it would round to 0% or 100%."""
    return f"{fraction:.{_count_decimals(fraction, 4) - 2}%}"


def format_ratio(value: float) -> str:
    """Return `value` with four decimals, or more if it would round to 0 or 1."""
    return f"{value:.{_count_decimals(value, 4)}f}"


def _count_decimals(value: float, minimum: int) -> int:
    distinct_counts = (count for count in range(minimum, 17) if round(value, count) not in (0, 1))
    return next(distinct_counts, minimum)


def _format_scaled(value: float | None, units: tuple[str, ...]) -> str:
    """Return `value` in the first of `units`, successive powers of 1,000, in which it is below 1,000."""
    if not value:
        return "-"
    for unit in units[:-1]:
        if value < 999.5:
            return f"{value:.3g}{unit}"
        value /= 1000
    return f"{value:,.1f}{units[-1]}"
