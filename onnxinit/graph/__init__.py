"""The index of a model: its values, what it stores, what its exporter recorded, shapes, and short walks."""
