"""Running, measuring and reporting graded episodes."""
