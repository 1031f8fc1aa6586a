"""Model stores in Ollama's layout: manifests by name, and blobs by their SHA-256.

`reader.StoreReader` reads any such store. `store.Store` is Moorage's own, the only one ever written.
"""
