"""Tests of values, in NumPy alone: whether a few short numbers rebuild them, and whether they are noise."""
