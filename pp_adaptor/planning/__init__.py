"""Finds the jobs that can go on from a checkpoint on some number of GPUs, for `pp-adapt plan`.

`candidates` lists the possible degrees and batches. `trials` converts the checkpoint for each one,
without writing, to see whether the model allows it. `memory` measures the fullest rank, and
`ranking` puts the best first. `search` runs these, and `job_settings` spells a plan for a job file.
"""
