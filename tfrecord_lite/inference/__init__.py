"""Statistics of records, and the schema that they give."""
