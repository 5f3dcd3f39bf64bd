"""Edits of the graph, one in each file."""
