"""What every attack is stated in: threats, losses, per-image random draws, and statistics."""
