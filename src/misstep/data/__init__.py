"""Task files and other agents' logs, read into misstep's types."""
