"""From nodes with sites to segments, steps and lifetimes."""
