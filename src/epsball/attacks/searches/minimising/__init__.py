"""Searches for the smallest change that fools a model. A budget only decides which of their answers count."""
