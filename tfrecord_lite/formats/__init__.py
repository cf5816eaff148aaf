"""Other file formats, one module each, and the work of converting to and from them."""
