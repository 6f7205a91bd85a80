"""Where each node runs. `assign.py` lists these passes in order."""
