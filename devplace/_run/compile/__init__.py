"""From a segment to an executable."""
