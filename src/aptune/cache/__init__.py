"""The feature cache: encoder outputs on disk, in memory and on the device."""
