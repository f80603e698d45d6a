"""Input transformations: what the model is shown in place of the image."""
