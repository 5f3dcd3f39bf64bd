"""What several nodes or tensors make together: layers, quantization, channels, residual branches, ties."""
