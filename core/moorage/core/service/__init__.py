"""Everything between a dialect and a runner: finding a model, loading it, and serving a request on it."""

from moorage.core.service.host import Service

__all__ = ["Service"]
