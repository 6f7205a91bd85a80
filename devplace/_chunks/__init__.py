"""Bounded memory: batches and Jacobians a chunk at a time, as plain JAX transformations."""
