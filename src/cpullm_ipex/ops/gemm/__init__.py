"""Linear layers, on float and quantized weights."""
