"""``save_shared``, ``load_shared``, their format, and the safe write."""
