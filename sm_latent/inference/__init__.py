"""Evidence about a fit: its errors, its distance from held-out data, and what may be wrong."""
