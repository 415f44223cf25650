"""Replacements for individual modules of a transformers model."""
