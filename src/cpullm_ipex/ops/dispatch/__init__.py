"""Probe the candidate backends of an op, and select one."""
