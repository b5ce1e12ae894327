"""Models: the graph of ops, the families written in it, and the conversion of their weights."""
