"""Plans that execute a graph."""
