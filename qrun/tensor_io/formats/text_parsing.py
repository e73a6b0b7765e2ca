"""Split delimited text into rows of fields, and parse the fields as numbers."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path

from qrun.errors import InputError

type Rows = dict[int, list[str]]
"""The fields of each row, by line number."""

# A comment, or Excel's `sep=` line. Spreadsheet errors such as #N/A, #DIV/0! and ### are not comments.
_COMMENT = re.compile(r"(?:^|\s)(?:#(?!N/A|[A-Z/0]+[!?]|#+(?:$|[,;\t]))|//).*|^%.*|^\"?sep=.\"?$")
_TO_ASCII = str.maketrans("[]{}\u201c\u201d\u2212\u2013", '    ""--', "\ufeff\u200b\x1a")
_NUMBER = re.compile(r"(?i)[+-]?(?:[.,]?\d[\d.,]*(?:e[+-]?\d+)?|0x[\da-f]+|nan|inf|infinity)|true|false")
# A number in one notation. The two placeholders are the thousands separator and the decimal mark.
_NOTATION = r"(?i)[^.,]*|[+-]?(?:\d*|[1-9]\d{0,2}(?:[%s]\d{3})+)(?:[%s]\d*)?(?:e[+-]?\d+)?"
_DECIMAL_POINT = re.compile(_NOTATION % (",", "."))
_DECIMAL_COMMA = re.compile(_NOTATION % (".", ","))
_NO_COMMA = re.compile("[^,]*")
_NOTATION_REMEDY = "Write numbers without thousands separators, and with a decimal point."


def read_lines(path: Path, errors: str = "strict", max_bytes: int = -1) -> list[str]:
    """Return the lines in the first `max_bytes` bytes of a text file, without their terminators."""
    return read_document(path, errors, max_bytes).removesuffix("\n").split("\n")


def read_document(path: Path, errors: str = "strict", max_bytes: int = -1) -> str:
    """Return the text in the first `max_bytes` bytes of a file, with every line terminator as a line feed."""
    import webencodings  # type: ignore[import-untyped]

    try:
        with path.open("rb") as file:
            text, _ = webencodings.decode(file.read(max_bytes), "utf-8", errors)
    except UnicodeDecodeError as error:
        raise InputError(f"it is not UTF-8 text: {error}.", "Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def select_content_lines(lines: Sequence[str]) -> dict[int, str]:
    """Return the non-empty lines by line number, without comments and brackets.

    A line of only `""` is not empty: pandas writes it for a missing value.
    """
    cleaned = enumerate((_COMMENT.sub("", line.translate(_TO_ASCII)) for line in lines), 1)
    return {line_number: line for line_number, line in cleaned if line.strip(' \t,;|"\xa0') or line == '""'}


def find_separators(lines: Sequence[str]) -> str:
    """Return the candidate separators, one per character.

    Only lines such as `1,25` have two candidates, since the comma may be a separator or a decimal mark.
    """
    text = "\n".join(line.strip() for line in list(filter(_is_mostly_numeric, lines)) or lines)
    if not re.search(r"\d,[ \t]", text) and (
        present := [separator for separator in ";\t|" if separator in text]
    ):
        return present[0]
    if "," in text and re.search(r"[.\"]|,\d*,|,(?!\d)|(?<!\d),", text):
        return ","
    return " " if "," not in text or re.search(r" |,0\d", text) else ", "


def _is_mostly_numeric(line: str) -> bool:
    tokens = re.findall(r'[^\s,;|"]+', line)
    return 2 * sum(map(is_number, tokens)) > len(tokens)


def split_rows(lines: dict[int, str], separator: str) -> Rows:
    """Split each line at `separator`, and drop its trailing empty fields."""
    rows = {}
    for line_number, line in lines.items():
        if separator == " " and (match := re.search(r"(?<![\d.])[1-9]\d? 0\d\d(?!\d)", line)):
            raise InputError(f"line {line_number}: {match[0]!r} may be one number or two.", _NOTATION_REMEDY)
        text = line.expandtabs(1).strip() if separator == " " else line
        try:
            fields = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
        except csv.Error as error:
            raise InputError(f"line {line_number}: {error}.", "Check its quotation marks.") from None
        rows[line_number] = fields = [field.strip().strip("'") for field in fields]
        while len(fields) > 1 and not fields[-1]:
            fields.pop()
    return rows


def is_number(field: str) -> bool:
    return _NUMBER.fullmatch(field) is not None


def parse_numbers(rows: Rows, keep_integers: bool) -> list[int | float]:
    """Parse every field, with a decimal point or a decimal comma throughout.

    With `keep_integers`, integers stay exact. Otherwise they are parsed as floats, so -0 keeps its sign.
    """
    for line_number, fields in rows.items():
        for column, field in enumerate(fields, 1):
            if not is_number(field):
                cause = f"{field[:40]!r} is not a number" if field else "the field is empty"
                remedy = "Below any header, write one number in each field, without spaces, units or '...'."
                raise InputError(f"line {line_number}, column {column}: {cause}.", remedy)
    field_with_comma = _find_first_mismatch(rows, _NO_COMMA)
    point_mismatch = _find_first_mismatch(rows, _DECIMAL_POINT)
    comma_mismatch = _find_first_mismatch(rows, _DECIMAL_COMMA)
    if point_mismatch and (comma_mismatch or not field_with_comma):
        raise InputError(
            f"{point_mismatch} does not fit the notation of the other numbers.", _NOTATION_REMEDY
        )
    if field_with_comma and not point_mismatch and not comma_mismatch:
        raise InputError(f"{field_with_comma} is ambiguous: a decimal comma, or thousands.", _NOTATION_REMEDY)
    translation = str.maketrans(",", ".", ".") if point_mismatch else str.maketrans("", "", ",")
    return [
        _parse_number(field.translate(translation).lower(), keep_integers)
        for row in rows.values()
        for field in row
    ]


def _find_first_mismatch(rows: Rows, pattern: re.Pattern[str]) -> str | None:
    """Return the line number and text of the first field that does not match `pattern`, for an error."""
    for line_number, fields in rows.items():
        for field in fields:
            if not pattern.fullmatch(field):
                return f"line {line_number}: {field!r}"
    return None


def _parse_number(text: str, keep_integers: bool) -> int | float:
    text = {"true": "1", "false": "0"}.get(text, text)
    try:
        if "x" in text:
            return int(text, 16)
        return int(text) if keep_integers and text.lstrip("+-").isdecimal() else float(text)
    except ValueError:
        raise InputError(f"{text[:40]!r} is not a number.", "Correct it.") from None
