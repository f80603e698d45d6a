"""Searches that need only the class that a model answers."""
