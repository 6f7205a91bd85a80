"""A kernel for products with few rows, such as one token's activations times a matrix of weights.

Such a product takes as long as reading its weights, if nothing else is done to them. XLA often
converts or unpacks the whole matrix first. This kernel does that work in registers:

    h @ (w.astype(bfloat16) * scales)    ->    custom call devplace_dot_i8_...(h, w, scales)

It knows no formats. It follows the steps that lead to the weights back to what is stored, and gets
a formula for one weight. Its lanes hold weights that are neighbours in memory.

| Files | Job |
|---|---|
| `tuning` | Which products get the kernel, and the sizes that it is tuned by |
| `terms`, `formulas` | The formula for one weight, and how the steps give it |
| `traversal` | In what order the weights are read, and how threads share them |
| `factors` | What neighbouring weights share, which is applied to their sum |
| `numbers`, `memory`, `writing` | The kernel's code: arithmetic, loads, and the loops around them |
| `calls` | The program that calls it |
"""
