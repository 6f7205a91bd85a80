"""The chooser: whether to keep a value, compute it again, fetch it again, or park it."""
