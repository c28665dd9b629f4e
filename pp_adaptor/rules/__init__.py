"""What Paddle and the model families do with keys, names, stages and ranks."""
