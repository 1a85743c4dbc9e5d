"""From graded episodes to training samples: GRPO groups, expert iteration and SFT sets."""
