"""The run directory and its formats. Imports no torch."""
