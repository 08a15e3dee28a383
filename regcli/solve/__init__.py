"""The algorithms. Each loop is written once, over the steps that a backend offers."""
