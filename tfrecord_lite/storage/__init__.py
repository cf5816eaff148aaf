"""Files on a disk, behind a URL or in an object: finding, reading and publishing them."""
