"""The agent loop, and running many episodes at once."""
