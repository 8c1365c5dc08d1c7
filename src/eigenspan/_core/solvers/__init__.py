"""Three ways from data to a spectrum."""
