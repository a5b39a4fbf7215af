"""Differential privacy for single photos: the noise, the training, and the budget that pays for both."""
