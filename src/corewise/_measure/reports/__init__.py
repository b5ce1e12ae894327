"""Any results as text tables, CSV, and one self-contained HTML page with plots."""

from corewise._measure.reports.plots import Axis, Plot, Series
from corewise._measure.reports.report import FLAG, Column, Headline, Report, Table, as_csv

__all__ = ["FLAG", "Axis", "Column", "Headline", "Plot", "Report", "Series", "Table", "as_csv"]
