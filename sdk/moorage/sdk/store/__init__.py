"""Model stores in Ollama's layout: manifests by name, and blobs by their SHA-256.

`shelf.Shelf` reads any such store. `store.Store` is Moorage's own, and the only one that is ever written.
"""
