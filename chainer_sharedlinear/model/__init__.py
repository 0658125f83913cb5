"""A user's model: walk it, find its ties, copy it, run it, and read its outputs."""
