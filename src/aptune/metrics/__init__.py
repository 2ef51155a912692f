"""Calibration, conformal sets and OOD metrics, on NumPy arrays."""
