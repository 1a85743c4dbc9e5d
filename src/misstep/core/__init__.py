"""Types, text formats and the executor. Imports nothing else from misstep."""
