"""Atomic files, locks, tables and image decoding."""
