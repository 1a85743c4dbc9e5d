"""From what happened to scores, and from scores to credit for each token."""
