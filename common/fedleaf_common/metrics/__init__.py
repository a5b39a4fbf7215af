"""Figures of a classifier, and tests of whether two differ."""
