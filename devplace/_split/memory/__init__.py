"""The planner: where each large array lives, and what is computed again so that it need not.

Home is treated as a compiler treats registers, and the CPU as the memory behind them. The planner
runs if a program has a budget, or annotations that pin arrays away from home.

| File | Job |
|---|---|
| `planner` | Calls the others. Under a budget `_run/budgets.py` asks it for plans until one fits. |
| `pins`, `parking` | What transfers and `residuals=` say about where arrays live |
| `rematerialize` | Makes a value again where it is read, if that is quicker than keeping it |
| `origins`, `saving` | Where a residual comes from, and how to hand a new one to its reader |
| `checkpoints` | Which activations are kept when products, or the trips of a loop, are repeated |
| `beside` | Runs products with few rows on the CPU, if that is quicker than a fetch |
| `experts` | Fetches each expert once, however many tokens have chosen it |
| `slice_first` | Takes a row of a huge array before light work on it. `../tile` cuts up the rest. |
| `buffers` | Which arrays must live on the same side, and which work goes with them |
| `knapsack` | Which buffers stay at home |
| `spill` | Adds the transfers by which the others are parked and fetched |
| `resident` | Keeps the first rows of a stack at home, if a loop reads it many times |
| `stages` | Gathers those transfers, so that few segments lie between them |
"""
