"""Using an exported model. Imports neither PyTorch nor Flower."""
