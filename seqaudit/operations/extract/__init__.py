"""The extract operation: train a surrogate of a model from its top-k lists, and evaluate it."""
