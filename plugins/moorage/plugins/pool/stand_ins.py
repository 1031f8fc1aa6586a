"""Models that only other members have. They stand in this server's catalog, so that every API lists them."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from msgspec import structs

from moorage.plugins.pool.choice import Listing
from moorage.sdk import Model, canonical_name

FORMAT = "pool"


def stand_in(listing: Listing) -> Model:
    details = structs.replace(listing.details, format=FORMAT)
    shared = {field: getattr(listing, field) for field in ("name", "digest", "size_bytes", "modified")}
    return Model(**shared, files=(), details=details)


def find(listings: Iterable[Listing], reference: str, *, patterns: bool) -> Listing | None:
    """By name, then by alias, and last by an alias that is a pattern."""
    wanted, listings = canonical_name(reference), list(listings)
    aliases = [(canonical_name(alias), listing) for listing in listings for alias in listing.aliases]
    matches = [
        *(listing for listing in listings if canonical_name(listing.name) == wanted),
        *(listing for alias, listing in aliases if alias == wanted),
        *(listing for alias, listing in aliases if patterns and fnmatchcase(wanted, alias)),
    ]
    return next(iter(matches), None)
