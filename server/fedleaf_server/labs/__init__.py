"""Which labs are there, and asking them over a Flower Grid."""
