"""Parse delimited text as spreadsheets save it: any common delimiter, decimal commas, quotes, titles and empty rows."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, repeat
from typing import NamedTuple

import numpy as np

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.files import TextFile, read_text

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
DELIMITERS = ("\t", ";", "|", ",")  # by priority; the comma is last because it may be a decimal separator
EMPTY_ROW_CHARACTERS = ' \t,;|"'
DELIMITER_SAMPLE_LINE_COUNT = 20  # taken from the end of the file, because a title comes first
HEADER_SEARCH_ROW_COUNT = 50
QUOTED_CELL = r'(?<![^\n\t;|, ])"[^"]*(?:""[^"]*)*"(?=[\n\t;|, ]|$)'
# Comments are matched too, so that a quote in one opens no cell.
COMMENT_OR_QUOTED_CELL_PATTERN = re.compile(rf"^[ \t]*#.*|(?P<cell>{QUOTED_CELL})", re.MULTILINE)


class Row(NamedTuple):
    line_number: int  # from 1
    cells: list[str]  # without trailing empty cells


@dataclass(frozen=True)
class DelimitedText:
    """The lines of a file and their dialect."""

    path: TextFile
    lines: list[str]  # as `_split_records` returns them; comment lines are empty
    delimiter: str
    is_plain_csv: bool  # comma-separated ASCII without quotes, padding or trailing delimiters

    @property
    def allows_decimal_comma(self) -> bool:
        return self.delimiter != ","

    def iter_rows(self, skip_line_count: int = 0) -> Iterator[Row]:
        """Yield the non-empty rows after the first `skip_line_count` lines."""
        reader = csv.reader(
            map(str.strip, islice(self.lines, skip_line_count, None), repeat(" ")),
            delimiter=self.delimiter,
            skipinitialspace=True,
        )
        try:
            for record_count, raw_cells in enumerate(reader, 1):
                line_number = skip_line_count + record_count
                if reader.line_num > record_count:  # the cell has swallowed the following rows
                    raise InputError(f"{self.path}, line {line_number}: a quote is not closed: close or remove it")
                cells = [cell.strip() for cell in raw_cells]
                while cells and not cells[-1].strip(EMPTY_ROW_CHARACTERS):
                    cells.pop()
                if cells:
                    yield Row(line_number, cells)
        except csv.Error as error:
            raise InputError(f"{self.path} is not delimited text ({error}): check the path") from None

    def normalize_numbers(self, text: str) -> str:
        """Replace Unicode minus signs and decimal commas in `text`, so that `float` accepts its numbers."""
        text = text.replace("\N{MINUS SIGN}", "-")
        return text.replace(",", ".") if self.allows_decimal_comma else text

    def is_number(self, cell: str) -> bool:
        try:
            float(self.normalize_numbers(cell))
        except ValueError:
            return False
        return True


@dataclass(frozen=True)
class Table:
    text: DelimitedText
    header: list[str]  # lower case; empty if the file has none
    header_line_number: int  # the data rows follow this line

    @property
    def path(self) -> TextFile:
        return self.text.path

    @cached_property
    def rows(self) -> list[Row]:
        return list(self.text.iter_rows(self.header_line_number))

    def read_first_row(self) -> Row | None:
        """Return the first data row, without parsing the others."""
        return next(self.text.iter_rows(self.header_line_number), None)

    def get_text_column(self, name: str) -> list[str]:
        column = self.header.index(name)
        return [cells[column] if column < len(cells) else "" for _, cells in self.rows]

    def is_text_column(self, column: int) -> bool:
        """Return whether `column` contains only text: no number, and nothing that starts like one."""
        values = [cells[column] for _, cells in self.rows if column < len(cells)]
        return any(values) and not any(self.text.is_number(cell) or re.match(r"[-+.#\d]", cell) for cell in values)

    def parse_columns(self, columns: Sequence[int]) -> FloatArray:
        """Return `columns` as a 2-D array. The other columns need not be numeric."""
        self._check_decimal_separators()
        self._check_row_lengths(max(columns) + 1)
        values = (self.text.normalize_numbers(cells[column]) for _, cells in self.rows for column in columns)
        try:
            return np.fromiter(map(float, values), np.float64).reshape(-1, len(columns))
        except ValueError:
            raise self._create_number_error(columns) from None

    def parse_named_columns(self, names: Sequence[str]) -> FloatArray:
        return self.parse_columns([self.header.index(name) for name in names])

    def parse_all_columns(self) -> FloatArray:
        """Return a fully numeric table as a 2-D array. No Python object is created per cell, for large files."""
        if self.read_first_row() is None:
            return np.empty((0, 0))
        self._check_decimal_separators()
        lines = self.text.lines[self.header_line_number :]
        if not self.text.is_plain_csv:
            quoted_value = f'"([^"\\n{self.text.delimiter}]*)"'  # a value that contains the delimiter is no number
            unquoted = re.sub(quoted_value, r"\1", "\n".join(lines))
            lines = [line.rstrip(EMPTY_ROW_CHARACTERS) for line in self.text.normalize_numbers(unquoted).splitlines()]
        try:
            values = np.loadtxt(lines, delimiter=self.text.delimiter.strip(" ") or None, comments=None, ndmin=2)
        except ValueError:
            column_count = max(len(row.cells) for row in self.rows)
            self._check_row_lengths(column_count)
            raise self._create_number_error(range(column_count)) from None
        if 1 < len(self.header) < values.shape[1]:
            self._check_row_lengths(values.shape[1])
        return values

    def _check_row_lengths(self, min_length: int) -> None:
        for line_number, cells in self.rows:
            if 1 < len(self.header) < len(cells):
                raise InputError(
                    f"{self.path}, line {line_number}: {len(cells)} values, but the header has {len(self.header)} "
                    "columns: check for decimal commas"
                )
            if len(cells) < min_length:
                raise InputError(
                    f"{self.path}, line {line_number}: {len(cells)} values, expected {min_length}: complete the row"
                )

    def _check_decimal_separators(self) -> None:
        """Reject numbers with both commas and points: one is a thousands separator, so 1,234 is ambiguous."""
        if not self.text.allows_decimal_comma or not any("," in line for line in self.text.lines):
            return
        numbers = [(row.line_number, cell) for row in self.rows for cell in row.cells if self.text.is_number(cell)]
        comma_numbers = [(line_number, cell) for line_number, cell in numbers if "," in cell]
        if comma_numbers and any("." in cell for _, cell in numbers):
            line_number, cell = comma_numbers[0]
            raise InputError(
                f"{self.path}, line {line_number}: '{cell:.40}' has a comma, and other numbers have a point: "
                "use one decimal separator"
            )

    def _create_number_error(self, columns: Sequence[int]) -> InputError:
        """Return the error for the first cell in `columns` that is not a number."""
        for line_number, cells in self.rows:
            for column in columns:
                if not self.text.is_number(cells[column]):
                    return InputError(
                        f"{self.path}, line {line_number}: '{cells[column]:.40}' is not a plain number: correct it"
                    )
        return InputError(f"{self.path} contains a number in an unsupported notation: use only the digits 0 to 9")


def read_table(
    path: TextFile,
    required_columns: Sequence[str] = (),
    header_hints: Sequence[str] = (),
    min_number_count: int = 3,
    normalize_name: Callable[[str], str] = str.lower,
) -> Table:
    """Read the table at `path` and locate its header.

    The header is the first row that has all `required_columns` or any of `header_hints`. Without required columns,
    it defaults to the row above the first row with `min_number_count` numbers. `normalize_name` converts a
    cell of the header to its column's name.
    """
    text, comments = _read_delimited_text(path)

    def is_header(row: Row) -> bool:
        names = set(map(normalize_name, row.cells))
        has_required_columns = required_columns and names >= set(required_columns)
        return bool(has_required_columns or (len(names) > 1 and names & set(header_hints)))

    candidates = [*islice(text.iter_rows(), HEADER_SEARCH_ROW_COUNT), *_find_commented_header(text, comments)]
    header = next(filter(is_header, candidates), None)
    if header is None and required_columns:
        raise InputError(f"{path} has no header row with the columns {', '.join(required_columns)}: add one")
    header = header or _infer_header(text, min_number_count, allow_title=text.delimiter == " " and not header_hints)
    return Table(text, list(map(normalize_name, header.cells)), header.line_number)


def _read_delimited_text(path: TextFile) -> tuple[DelimitedText, list[Row]]:
    """Return the file's text with its detected delimiter, and its comment lines as rows."""
    content = read_text(path)
    lines = _split_records(content)
    comment_by_line_number = {}
    for index, line in enumerate(lines if "#" in content else ()):
        if line.lstrip().startswith("#"):
            comment_by_line_number[index + 1] = line.strip()
            lines[index] = ""

    delimiter = _detect_delimiter(lines)
    is_plain_csv = (
        delimiter == ","
        and content.isascii()
        and not any(token in content for token in (*' \t;|"', ",\n"))
        and not content.endswith(",")
    )
    text = DelimitedText(path, lines, delimiter, is_plain_csv)

    comments = []
    for line_number, line in comment_by_line_number.items():
        cells = line.split(delimiter)
        if re.match(r"#[^\s#]", cells[0]) and any(map(text.is_number, cells)):
            raise InputError(
                f"{path}, line {line_number}: '{cells[0]:.40}' may be a value or start a comment: "
                "correct or quote the value, or put a space after the #"
            )
        comments.append(Row(line_number, [cell.strip() for cell in line.lstrip("# ").split(delimiter)]))
    return text, comments


def _split_records(content: str) -> list[str]:
    """Split `content` into lines. A row with a line break in a quoted cell is one element, followed by empty ones."""
    lines = content.split("\n")
    line_index = record_index = offset = 0
    for match in COMMENT_OR_QUOTED_CELL_PATTERN.finditer(content) if '"' in content else ():
        if not (break_count := (match["cell"] or "").count("\n")):
            continue
        if skipped_count := content.count("\n", offset, match.start()):
            line_index = record_index = line_index + skipped_count
        continuation = slice(line_index + 1, line_index + 1 + break_count)
        lines[record_index] = "\n".join([lines[record_index], *lines[continuation]])
        lines[continuation] = [""] * break_count
        line_index, offset = line_index + break_count, match.end()
    return lines


def _detect_delimiter(lines: list[str]) -> str:
    """Return the first of DELIMITERS that occurs in most of the last non-empty lines, or else a space."""
    non_empty_lines = (line for line in reversed(lines) if line.strip(EMPTY_ROW_CHARACTERS))
    sample = [re.sub(QUOTED_CELL, "", line) for line in islice(non_empty_lines, DELIMITER_SAMPLE_LINE_COUNT)]
    return next((token for token in DELIMITERS if sum(token in line for line in sample) > len(sample) / 2), " ")


def _find_commented_header(text: DelimitedText, comments: list[Row]) -> list[Row]:
    """Return the last comment above the rows if it has as many cells, which is how numpy.savetxt writes a header."""
    if (first_row := next(text.iter_rows(), None)) is None:
        return []
    leading_comments = [comment for comment in comments if comment.line_number < first_row.line_number]
    return [comment for comment in leading_comments[-1:] if len(comment.cells) == len(first_row.cells)]


def _infer_header(text: DelimitedText, min_number_count: int, allow_title: bool) -> Row:
    """Return the row above the first numeric row.

    With `allow_title`, a row of another length is a title instead: split at spaces, a title looks like a header.
    """
    previous_row = Row(0, [])
    is_title = False
    for row in text.iter_rows():
        if sum(map(text.is_number, row.cells)) >= min_number_count:
            has_frame_column = any("frame" in name.lower() for name in previous_row.cells[:2])
            is_title = allow_title and len(previous_row.cells) != len(row.cells) and not has_frame_column
            break
        previous_row = row
    return Row(previous_row.line_number, []) if is_title else previous_row
