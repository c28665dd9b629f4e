"""Runs conversions unattended: `batch` a list of them, and `watch` each save as it appears."""
