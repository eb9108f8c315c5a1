"""Read a column's cells as numbers, in the ways that spreadsheets write them.

Only a cell such as 1,234 or 1.234 can mean two things. The column's other cells decide, then the file's other
columns, then its separator. If none does, or the last two disagree, the user must.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

import oarlock
from oarlock.tasks.table.files import Cells, Sheet, shown

Mask = NDArray[np.bool_]

MISSING = [
    "",
    "na",
    "n/a",
    "#n/a",
    "<na>",
    "nan",
    "null",
    "none",
    "nil",
    "?",
    "-",
    "--",
    ".",
    "\u2013",
    "\u2014",
]
"""What stands for no value among numbers, in lower case."""

_UNIT = r"[%\p{Sc}]"
_EXPONENT = r"([eE][+-]?\d+)?"
_FORMS = {
    ".": rf"^[+-]?((\d+\.?\d*|\.\d+){_EXPONENT}|[1-9]\d{{0,2}}((,\d\d)*(,\d\d\d)+|([ ']\d\d\d)+)(\.\d*)?)$",
    ",": rf"^[+-]?((\d+(,\d+)?|,\d+){_EXPONENT}|[1-9]\d{{0,2}}((\.\d\d\d)+|([ ']\d\d\d)+)(,\d+)?)$",
}
_REWRITES = [
    (rf"^([(+\x{{2212}}-]?)\s*{_UNIT}\s*", r"\1"),
    (rf"\s*{_UNIT}(\)?)$", r"\1"),
    (r"^\((.+)\)$", r"-\1"),
    (r"^([\d.,' ]+)-$", r"-\1"),
    (r"\x{2212}", "-"),
    (r"\x{2019}", "'"),
]


def matching(cells: Cells, pattern: str) -> Mask:
    return _mask(pc.match_substring_regex(cells, pattern))


def _mask(booleans: Cells) -> Mask:
    mask: Mask = booleans.to_numpy(zero_copy_only=False)
    return mask


def are_missing(cells: Cells) -> Mask:
    return _mask(pc.is_in(pc.ascii_lower(cells), pa.array(MISSING, cells.type)))


class Numbers:
    """One column, and which of its cells are numbers under each decimal mark."""

    def __init__(self, sheet: Sheet, name: str) -> None:
        self._sheet, self._name = sheet, name
        self._cells = self._bare = sheet.cells(name)
        self.present = ~are_missing(self._cells)
        self._match()
        self._is_plain = not self.strays.any()
        if not self._is_plain:
            self._bare = pc.utf8_normalize(self._cells, "NFKC")
            for pattern, replacement in _REWRITES:
                self._bare = pc.replace_substring_regex(self._bare, pattern, replacement)
            self._match()

    def _match(self) -> None:
        self._fits = {mark: matching(self._bare, form) for mark, form in _FORMS.items()}
        self.strays: Mask = self.present & ~self._fits["."] & ~self._fits[","]
        """The cells that hold something else than a number."""

    def _only_with(self, mark: str) -> Mask:
        return self._fits[mark] & ~self._fits["," if mark == "." else "."]

    @property
    def marks(self) -> set[str]:
        """The decimal marks that some cell needs."""
        return {mark for mark in _FORMS if self._only_with(mark).any()}

    def values(self, decimal: str | None, advice: str = "") -> NDArray[np.float64]:
        """Parse the column, with NaN for missing values. `advice` ends the error for a cell that is no number."""
        if self.strays.any():
            raise self._refusal(self.strays, f"which is not a number; correct it or leave it empty{advice}")
        mark = "." if self._sheet.name(self._name) in self._sheet.typed else decimal or self._mark()
        if (unfit := self.present & ~self._fits[mark]).any():
            fix = "correct it, or change --set decimal=" if decimal else "write the whole column in one way"
            raise self._refusal(unfit, f"which is not a number with the decimal mark {mark!r}; {fix}")
        text = pc.replace_substring_regex(self._bare, rf"^\+|[ '{',' if mark == '.' else '.'}]", "")
        text = pc.if_else(self.present, pc.replace_substring(text, ",", "."), None)
        values: NDArray[np.float64] = text.cast(pa.float64()).to_numpy(zero_copy_only=False)
        if np.isinf(values).any():
            raise self._refusal(np.isinf(values), "which is too large; correct it or leave it empty")
        return values if self._is_plain else values / self._divisor()

    def _divisor(self) -> int:
        """Return 100 for percentages, else 1. Refuse mixed units, but allow amounts without their currency sign."""
        units = pc.struct_field(pc.extract_regex(self._cells, f"(?P<unit>{_UNIT})"), "unit")
        found = units.drop_null().unique().to_pylist()
        if len(found) > 1 or (found == ["%"] and (self.present & _mask(units.is_null())).any()):
            others = self.present & ~_mask(pc.equal(units, found[0]).fill_null(False))
            raise self._refusal(others, f"and other cells are in {found[0]}; use one unit in the column")
        return 100 if found == ["%"] else 1

    def _mark(self) -> str:
        if own := self.marks:
            return max(sorted(own), key=lambda mark: int(self._only_with(mark).sum()))
        written = {mark for mark in _FORMS if (self.present & matching(self._bare, f"[{mark}]")).any()}
        if not written:
            return "."
        separator, elsewhere = self._sheet.separator, _marks_in(self._sheet)
        usual = "," if separator == ";" else "."
        if len(elsewhere) != 1:
            if usual in written:
                return usual
        # One column of versions or lists, such as 1.2 or 1,2, must not overrule the separator.
        elif elsewhere == {usual} or usual not in written or separator not in (",", ";"):
            return min(elsewhere)
        raise self._refusal(
            self.present & matching(self._bare, "[.,]"),
            f"where {shown(written)} may mark decimals or thousands; "
            "name the file's decimal mark with --set decimal=point or decimal=comma",
        )

    def _refusal(self, cells: Mask, complaint: str) -> oarlock.BadInput:
        return oarlock.BadInput(f"{self._sheet.holds(self._name, int(cells.argmax()))}, {complaint}")


def _marks_in(sheet: Sheet) -> set[str]:
    """The decimal marks that the file's columns of numbers need."""
    if not sheet.decimal_marks:
        names = (
            name
            for name, column in zip(sheet.names, sheet.columns, strict=True)
            if column is not None and sheet.names.count(name) == 1 and name not in sheet.typed
        )
        columns = (Numbers(sheet, name) for name in names)
        sheet.decimal_marks.append({mark for each in columns if not each.strays.any() for mark in each.marks})
    return sheet.decimal_marks[0]
