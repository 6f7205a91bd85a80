"""What each of JAX's primitives does to one matrix of a batch, written for a kernel.

A rule sees arrays whose batch axes have length 1, so an equation's parameters hold as they are:

    dot_general f32[4096,7,64] f32[4096,64,7]   ->   a product of [1,7,64] and [1,64,7]

Most rules only return a new `Array` that reads their operands, so a chain of them becomes one loop.
An equation that has no rule, such as `fft`, is left to XLA.
"""

from devplace._kernels.rules import algebra, arithmetic, indexing, shapes
from devplace._kernels.rules.table import RULES, Call, has_rule, holds

__all__ = ["RULES", "Call", "algebra", "arithmetic", "has_rule", "holds", "indexing", "shapes"]
