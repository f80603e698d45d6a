"""Running attacks over data sets and counting what happened."""
