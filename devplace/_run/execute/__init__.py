"""From a plan's steps to a call: on the host, on lanes, or inside a foreign jit."""
