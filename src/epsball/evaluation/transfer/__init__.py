"""Attacks made on source models and scored on targets."""
