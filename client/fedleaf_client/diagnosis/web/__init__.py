"""`fedleaf serve`: a page and a JSON endpoint for one model."""
