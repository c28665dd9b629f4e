"""The job's own model: built for --model, or running, for resume. Paddle is imported only here."""
