"""This package decides what each rank of the target job holds. It moves no bytes.

`plan.py` turns a request into a list of steps, and `run.py` carries them out on the lazy tensors.
The modules whose names end in `_steps` have one function for each step.
"""
