"""The built-in plugins. Each loads by entry point and imports only `moorage.sdk`."""
