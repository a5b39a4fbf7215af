"""A lab's dataset: its labels, its photos, their copies and their split."""
