"""Near-duplicate detection from thumbnails: a coarse neighbor search, then alignment."""
