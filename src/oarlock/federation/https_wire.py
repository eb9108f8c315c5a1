"""What both ends of the HTTPS wire agree on."""

from oarlock.federation.messages import PROTOCOL

PREFIX = f"/v{PROTOCOL}/"
SESSION = "Oarlock-Session"
STATUS = {"denied": 403, "invalid": 400, "rejoin": 409, "stale": 409, "update": 422, "again": 503}
IDLE_SECONDS = 60.0
