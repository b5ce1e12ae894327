"""Results as text tables, CSV, and one self-contained HTML page with plots. They may be of anything."""

from corewise._reports.files import check_output, write_output
from corewise._reports.page import Headline, Report
from corewise._reports.plots import Axis, Plot, Series
from corewise._reports.records import as_csv
from corewise._reports.tables import Column, Table

__all__ = [
    "Axis", "Column", "Headline", "Plot", "Report", "Series", "Table", "as_csv", "check_output", "write_output",
]  # fmt: skip
