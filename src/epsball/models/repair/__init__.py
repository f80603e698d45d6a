"""Gradients for a model that hides its own: finding where they break, and passing through or around that place."""
