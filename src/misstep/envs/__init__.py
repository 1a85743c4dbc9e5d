"""Users' tools as environments, and the executor that calls them."""
