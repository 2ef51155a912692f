"""The life cycle of a run: claim, skip, resume, log and record."""
