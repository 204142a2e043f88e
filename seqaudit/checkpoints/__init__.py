"""Loading and saving checkpoints without executing code from them."""
