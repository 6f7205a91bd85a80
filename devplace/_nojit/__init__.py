"""`nojit`: ordinary Python between segments, with its derivatives."""
