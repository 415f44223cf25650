"""Convert requests to token ids and constraints, and output tokens to text and tool calls."""
