"""The OpenAI-compatible server. The engine runs in a child process."""
