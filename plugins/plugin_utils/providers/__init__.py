"""List a cluster's nodes. There is one provider for each `source` of the inventory plugin."""
