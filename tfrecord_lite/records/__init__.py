"""The records of files, from start to end or by number. Nothing here decodes a payload."""
