"""Mixture-of-experts routing and GEMMs."""
