"""What a graph does with each stored value."""
