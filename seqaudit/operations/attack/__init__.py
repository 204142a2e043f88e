"""The attack operation: pollute the given histories."""
