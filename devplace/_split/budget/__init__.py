"""Fitting a program that has no annotations into a budget for its home device's memory.

Home is treated as a compiler treats registers, and the CPU as the memory behind them.

| File | Job |
|---|---|
| `thinning` | Saves fewer residuals, where light work gives the rest |
| `pieces` | Cuts a product with one very large operand into several |
| `families` | Says which arrays must live on the same side, and which work goes with them |
| `choice` | Picks the families that stay at home |
| `visits` | Adds the transfers by which the others visit it |
| `heads` | Keeps the first rows of a stack at home, if a loop reads it many times |
| `stages` | Gathers those transfers, so that few segments lie between them |
| `fitting` | Calls these in order. `_run/budgets.py` repeats that until the plan's peak fits. |
"""
