"""Intervals, tables, plots and the HTML report."""
