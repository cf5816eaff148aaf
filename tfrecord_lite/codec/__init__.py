"""Bytes to arrays and back. Nothing here touches a file."""
