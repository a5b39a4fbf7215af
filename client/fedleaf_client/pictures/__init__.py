"""Filters and segmentation on plain arrays. Training and diagnosis share them, so nothing here imports PyTorch."""
