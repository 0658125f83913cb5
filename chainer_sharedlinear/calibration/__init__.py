"""A user's model and samples: copy, batch, run, record and compare."""
