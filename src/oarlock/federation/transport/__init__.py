"""How requests get from a silo to the coordinator."""
