"""Unattended conversions: a list of jobs, or checkpoints as they appear."""
