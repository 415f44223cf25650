"""In-process inference without a server: `LLM`, batch files and the terminal chat."""
