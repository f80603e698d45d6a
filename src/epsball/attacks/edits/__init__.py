"""Changes inside the model that last for one pass."""
