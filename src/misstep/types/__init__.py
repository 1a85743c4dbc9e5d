"""The records and protocols that every other package passes around."""
