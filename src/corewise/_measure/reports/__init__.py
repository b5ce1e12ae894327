"""Results as text tables, CSV, and one self-contained HTML page with plots. They may be of anything."""

from corewise._measure.reports.plots import Axis, Plot, Series
from corewise._measure.reports.report import (
    Column,
    Headline,
    Report,
    Table,
    as_csv,
    check_output,
    write_output,
)

__all__ = [
    "Axis", "Column", "Headline", "Plot", "Report", "Series", "Table", "as_csv", "check_output",
    "write_output",
]  # fmt: skip
