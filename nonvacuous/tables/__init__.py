"""From a user's file or frame to features and classes, and on to a certificate.

`parsing.parse` takes the steps in order, and is the place to start reading:

1. `sources` is the one way in. It reads any of the `formats` into a `table.Table`, within the `limits`.
2. `doubts` asks about whatever could be read in two ways, unless the user's `reading` has settled it.
3. `inference` learns the schema from the prior's rows alone: the classes of the `labels`, and each column's
   type and scale. `disclosure` leaves out what would give a person away.
4. `examples` applies the schema to every row. `values` reads a whole column, and `cells` one cell.
5. `checks` looks for dependent rows. Later, `drift` compares a new file with the certified one.
"""
