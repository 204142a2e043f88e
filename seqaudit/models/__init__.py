"""The Recommender interface, its implementations and the encoders."""
