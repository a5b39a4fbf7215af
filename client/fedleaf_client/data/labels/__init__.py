"""Which class each photo has, from folders or from tables."""
