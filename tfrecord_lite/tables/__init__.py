"""Records as the columns of a table, for Arrow and for other file formats."""
