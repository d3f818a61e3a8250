"""One subpackage for each kind of sample. Each implements ``data.modality``."""
