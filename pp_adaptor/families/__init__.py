"""Architectures and the libraries that build them. Both are YAML files in this folder."""
