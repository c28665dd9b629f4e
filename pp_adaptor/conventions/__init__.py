"""This package states what Paddle does with keys, names, stages and ranks, as pure functions."""
