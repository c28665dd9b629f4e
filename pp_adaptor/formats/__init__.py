"""File formats: index a file without reading its tensors, or lay one out."""
