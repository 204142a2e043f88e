"""The audit operation: attack a sample of a log's users, and gate the model on the results."""
