"""A reader for each format of file. `nonvacuous.tables.sources` chooses among them."""
