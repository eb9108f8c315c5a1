"""Estimates of memory, traffic and time for each layout, before any machine is rented."""
