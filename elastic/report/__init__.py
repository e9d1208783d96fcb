"""Showing a run to people: the progress display and the HTML report."""
