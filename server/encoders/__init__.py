"""Embedding and reranking with text encoders."""
