"""Prompts for each role and format, and the reading of replies."""
