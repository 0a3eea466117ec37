"""The Python state around a call: what it reads, whether that still holds, and what it writes."""
