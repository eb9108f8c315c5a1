"""The wire for a cluster: rank 0 coordinates, and each other rank is a silo."""
