"""Vision models from timm and transformers."""
