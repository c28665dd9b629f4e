"""This package indexes files without reading their tensors, and lays out files to be written."""
