"""Files on a disk, behind a URL or in an object: reading them, and publishing new ones."""
