"""``distill``."""
