"""Turning findings into plans, and carrying them out on a model in memory."""
