"""This package describes architectures, and the libraries that build them, from its YAML files."""
