"""APA on few-shot text tasks."""
