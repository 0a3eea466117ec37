"""From a call to its program, and from the program's outputs to Python's result."""
