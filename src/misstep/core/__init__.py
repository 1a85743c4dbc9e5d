"""Errors, files, hashes and JSON values. Imports nothing else from misstep."""
