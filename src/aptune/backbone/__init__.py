"""Frozen CLIP: loading its weights, preprocessing images, and encoding images and text."""
