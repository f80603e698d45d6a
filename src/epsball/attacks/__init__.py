"""Attacks: an objective and a search, run by one driver."""
