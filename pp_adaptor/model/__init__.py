"""This package describes a checkpoint apart from any layout, in tensors that are read lazily."""
