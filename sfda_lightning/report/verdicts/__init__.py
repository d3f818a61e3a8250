"""Plain-text conclusions from run records. This package does not import matplotlib."""
