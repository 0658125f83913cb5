"""The samples, the error that is measured on them, and its bound."""
