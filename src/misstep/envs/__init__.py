"""Users' tools and tasks, adapted to the core types."""
