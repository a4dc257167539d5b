"""From a user's file or frame to features and classes.

`sources` reads it into a `Table` of typed columns. `inference` learns a schema from the prior's rows, and
`examples` applies it. Whatever could be read in two ways is settled, or asked about, in `doubts`.
"""
