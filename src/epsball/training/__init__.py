"""Adversarial training: one loop over the phases of a recipe."""
