"""From live objects to a graph."""
