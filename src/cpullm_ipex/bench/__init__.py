"""Throughput and quality measurements, against other engines and the host's roofline."""
