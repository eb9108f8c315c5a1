"""Jobs of several nodes, and jobs that restart."""
