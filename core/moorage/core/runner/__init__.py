"""The process that holds one loaded model. All but `protocol` runs there, never in the server."""
