"""Grades, step labels and rewards."""
