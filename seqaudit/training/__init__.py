"""The training loop, the next-item task and the defenses."""
