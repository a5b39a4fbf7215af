"""Summing the labs' answers, plainly or under masks, and checking the sum."""
