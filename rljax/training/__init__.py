"""The learner, the loop, checkpoints and metrics."""
