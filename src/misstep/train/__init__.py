"""The warm start and RL, on TRL's trainers."""
