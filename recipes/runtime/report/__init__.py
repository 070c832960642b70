"""The report: its tables and plots, and a module for what each recipe or monitor puts into it."""

from recipes.runtime.report.sections import Findings, Plot, Table, plot_series, render_report, with_interval

__all__ = ["Findings", "Plot", "Table", "plot_series", "render_report", "with_interval"]
