"""Testing a run's arms against each other, and the report."""
