"""What is checked and sized before any training."""
