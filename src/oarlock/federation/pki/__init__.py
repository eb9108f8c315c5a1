"""Who belongs to a federation, and how they prove it: its certificate authority, roster and invites."""
