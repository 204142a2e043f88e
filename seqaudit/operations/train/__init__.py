"""The train operation: train a model on a log."""
