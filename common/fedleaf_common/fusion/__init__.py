"""Joining the members' probabilities into one answer: the rules, their tuning and calibration."""
