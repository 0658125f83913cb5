"""Run these from the root of a clone, as README.md here says."""
