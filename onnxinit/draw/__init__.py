"""Fresh values: rules, samplers and quantizers, in NumPy alone."""
