"""Small models from many fields, each beside the loop that a person would write to chunk it."""
