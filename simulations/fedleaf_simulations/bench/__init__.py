"""`fedleaf bench`: our simulation against Flower's own with ordinary PyTorch, each in a fresh process."""
