"""Findings from records, and the page."""
