"""/v1/responses, without state: each request carries its whole conversation."""
