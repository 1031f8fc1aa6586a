"""The server itself. It names no vendor, engine, file format or dialect; plugins import `moorage.sdk`."""

VERSION = "0.1.0"
SDK_VERSION = "0.1"
