"""Other agents' logs: each format's reader, and the episodes and tasks that are made of them."""
