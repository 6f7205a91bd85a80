"""`on` and `transfer`: how a program is marked, and how the marks pass through JAX's rules."""
