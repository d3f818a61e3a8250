"""The version. The build reads it from here, so an uninstalled checkout has it too."""

__version__ = "0.3.0"
