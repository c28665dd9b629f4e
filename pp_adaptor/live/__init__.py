"""This package deals with the job's own Paddle model, and is the only one that needs Paddle.

For --model, it has the model built in another process, and describes it. For resume, it describes
a running rank's model, and loads a checkpoint into it.
"""
