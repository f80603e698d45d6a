"""The forms in which images are kept."""
