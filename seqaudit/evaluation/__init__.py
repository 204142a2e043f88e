"""Ranking, evaluation batches and user populations, shared by attacks, checkpoints and training."""
