"""The agent loop for one episode, with its strategies, memory and routing."""
