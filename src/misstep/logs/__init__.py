"""Turning the logs of other agents into episodes."""
