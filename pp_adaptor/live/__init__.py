"""The job's own model: built for --model, or running, for resume. Only here is Paddle needed."""
