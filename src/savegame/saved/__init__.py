"""Reads saved items as a graph, whichever format they have. Nothing here knows of live objects."""
