"""Embedding models and rerankers: their options, their inputs, their steps, and `Embedder` and `Reranker`."""
