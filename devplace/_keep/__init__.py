"""The chooser: whether to keep a value, compute it again or fetch it again."""
