"""Quantize weights, and slice or concatenate quantized ones."""
