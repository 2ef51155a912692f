"""CoOp-format logs as tables and plots. Imports no torch."""
