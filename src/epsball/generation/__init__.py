"""Training images from a diffusion model, labelled by a classifier."""
