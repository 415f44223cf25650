"""Record kernel launches, and run them on torch's OpenMP threads."""
