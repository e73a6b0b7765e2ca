"""Graph-to-graph transformations, which run before any input is known."""
