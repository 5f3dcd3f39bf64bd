"""Files and bytes: read a model without its weights, and write one by streaming them."""
