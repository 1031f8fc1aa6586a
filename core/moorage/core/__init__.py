"""The server itself. It names no vendor, engine, file format or dialect; plugins import `moorage.sdk`."""

VERSION = "0.1.0"
"""The version of Moorage."""
SDK_VERSIONS = ("0.1", "0.2", "0.3")
"""Each holds what the manuals of those before it showed, so a plugin that asks for any of them runs."""
SDK_VERSION = SDK_VERSIONS[-1]
"""The version of the SDK, which a `Manifest` may require."""
