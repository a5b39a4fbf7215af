"""Settings and recipes: what users write, parsed once into frozen records."""
