"""Tiling: compute large intermediate values a slice at a time, so that they never exist whole.

    h = tanh(x @ a)                 becomes        for i in range(n):
    y = h @ b                                          y[i] = tanh(x[i] @ a) @ b

A *tile* is one trip's slice of a value. A value that exists only as tiles is *transient*, and any
other is *kept*. A transient value is computed again in each loop that needs it.

| File | Job |
|---|---|
| `cuts` | The words for it: a `Cut` of a value, and a `Way` to do a node in slices |
| `ways` | The ways of each node, from the table of operations. This is the analysis of rows. |
| `positions` | The ways of operations that must know which rows they have, such as `iota` |
| `windows` | Those of convolutions and pooling, whose tiles overlap |
| `inward` | Moves the work on large values into the loops that read them |
| `transient` | Chooses the transient values |
| `fusion` | Gathers the work on them into as few loops as it can |
| `loops` | Writes those loops |
| `repeats` | Copies a loop for each further layer that has the same one |
| `tiling` | Calls these in order, and sizes the tiles |
"""
