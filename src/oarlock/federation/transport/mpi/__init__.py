"""The transport for a cluster: under one mpirun, rank 0 coordinates, and each other rank is a silo."""
