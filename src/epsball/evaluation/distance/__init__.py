"""How far each image is from a mistake."""
