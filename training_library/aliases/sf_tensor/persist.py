"""Implement the download decorator of `sf_tensor.persist`."""

import muster

# A script written for that guide cannot say whether its nodes share a folder, so node 0 always goes first.
dataDownload = muster.once_per_node(shared=True)
