"""A model call, from its request to its settlement."""
