"""Trained adapters, written for use elsewhere."""
