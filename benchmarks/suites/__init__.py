"""One module of cases per topic."""
