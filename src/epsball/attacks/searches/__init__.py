"""Ways of moving through the ball, one paper to a file."""
