"""The shell scripts, packaged so that `aptune host init` can copy them."""
