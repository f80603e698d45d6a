"""Setting results against each other, image by image."""
