"""From a PyTorch module to the text of a graph-dialect module."""
