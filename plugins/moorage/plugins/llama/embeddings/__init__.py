"""Embedding and reranking."""
