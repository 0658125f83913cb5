"""``share_weights`` and ``unshare_weights``."""
