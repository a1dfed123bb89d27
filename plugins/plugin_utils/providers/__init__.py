"""Where lists of nodes come from: one file per `source` of the inventory plugin."""
