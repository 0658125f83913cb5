"""The arithmetic, on plain arrays: ``product`` for any device, ``cpu`` and ``gpu`` for one."""

from .product import Product, can_run_now

__all__ = ["Product", "can_run_now"]
