"""Tests of values, in NumPy alone: whether a few round numbers rebuild them, and whether they are noise."""
