"""Plain data as text and HTML. Nothing here knows of JAX."""
