"""From a trained dense model to a shared one, and back."""
