"""Who belongs to a federation: its certificate authority, roster and invites."""
