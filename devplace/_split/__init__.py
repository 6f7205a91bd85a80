"""The splitter: pure passes from a program to a plan. `split.py` lists them in order."""
