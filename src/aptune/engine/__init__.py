"""The one training loop, with resuming and evaluation. It prints nothing."""
