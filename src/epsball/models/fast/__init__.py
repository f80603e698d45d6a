"""The tuned path: the same model, with its heavy calls rerouted for fast gradients."""
