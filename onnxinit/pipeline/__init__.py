"""The public functions, each a path from loading a model to a result."""
