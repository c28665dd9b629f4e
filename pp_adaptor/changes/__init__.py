"""These modules change a model's form: its keys, fusions, types, vocabulary, LoRA and library.

A change is a function from a Model to a Model. Tensors are lazy, so a change only describes the
new values, which are computed when the target is written.
"""
