"""The graph dialect: its ops as Python values, and their text."""
