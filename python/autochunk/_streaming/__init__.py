"""Models whose tensors lie on the host: their placement, pinning, and copies on the device."""
