"""Vector kernels for batches of small matrices on a CPU.

LAPACK takes one matrix at a time, so on small ones it spends its time on calls and short loops.
A kernel takes a *block* of 8 or 16 matrices and puts each in one *lane* of the processor's vector
registers. Every instruction then works on the whole block.

| Files | Job |
|---|---|
| `code`, `vector`, `matrix` | A small language: loops, numbers with one value a lane, and arrays |
| `tiles`, `permutations`, `scaling`, `windows` | What the decompositions share |
| `elimination`, `householder`, `thin`, `reductions` | Those with a fixed number of steps |
| `spectra`, `jacobi`, `bands` | `svd` and `eigh` |
| `balancing`, `schur`, `eig` | The general eigenproblem |
| `decompositions` | Which of JAX's primitives they serve, and up to what size |
| `products`, `functions`, `rules` | Products, `exp` and the like, and what JAX's primitives do |
| `limits` | Which operations are worth a kernel |
| `ssa`, `simplify` | A jaxpr as a flat list of steps, with its loops and branches |
| `members`, `shares` | How the matrices lie in each step's values |
| `groups`, `rewrite` | Which steps share a kernel, and the program that calls it |
| `transposes`, `writer`, `one_block` | One kernel's code |
| `handler`, `linking` | How XLA calls it on its threads |
| `dot` | Another kind of kernel in that language, for one large product with few rows |
"""
