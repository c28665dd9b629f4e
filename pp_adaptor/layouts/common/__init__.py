"""This package holds what several layouts share, and `Layout`, the base class of them all."""
