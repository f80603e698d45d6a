"""Loading models, and running them exactly or fast."""
