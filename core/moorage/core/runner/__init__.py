"""The process that holds one loaded model. All but `messages` runs there, never in the server."""
