"""The public collectives, which oarlock.comm exports."""
