"""From an array at one site to the same array at another."""
