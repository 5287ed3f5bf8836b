"""Training: step functions, the loop, checkpoints, initialization and inference methods."""
