"""The step program: a model as a list of kernel launches over fixed buffers."""
