"""The fitted model, and predicting and explaining with it."""
