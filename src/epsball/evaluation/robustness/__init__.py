"""Robust accuracy: the worst case of a suite of attacks, for each image."""
