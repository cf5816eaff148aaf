"""Datasets: files and the codec put together."""
