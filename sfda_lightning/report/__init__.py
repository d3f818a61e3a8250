"""Rankings and run records as tables, figures and one HTML page."""
