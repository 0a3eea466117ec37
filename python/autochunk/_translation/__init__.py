"""From a graph of ATen operators to one in the dialect."""
