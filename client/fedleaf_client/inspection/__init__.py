"""Checking a lab's photos before training."""
