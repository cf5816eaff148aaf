"""The records of files, from start to end or by number, and the loop that decodes them."""
