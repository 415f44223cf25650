"""Ops that transform each row independently."""
