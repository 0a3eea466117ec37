"""Runs a model on tensors that have types but no data, to get a graph of ATen operators."""
