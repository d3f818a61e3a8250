"""Images: decoding, duplicates, previews and preprocessing."""
