"""Every public name. Whatever is not listed here is private."""

__all__ = []
