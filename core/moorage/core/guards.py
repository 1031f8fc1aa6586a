"""Which plugins guard requests. A server never runs without one of those."""

AUTHENTICATE, WRAP_REQUEST = GUARD_HOOKS = "moorage_authenticate", "moorage_wrap_request"
