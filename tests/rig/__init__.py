"""The oracle: Paddle's own trainer, run on CPUs with one forked process a rank."""

import os

# Ranks are forked, and OpenMP's threads do not survive a fork.
os.environ.setdefault("OMP_NUM_THREADS", "1")
