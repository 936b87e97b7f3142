"""One runner for each layout of graph."""
