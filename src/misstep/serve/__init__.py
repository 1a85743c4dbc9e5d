"""A trained pair at work: in a program, behind HTTP, on a queue, or in a graph."""
