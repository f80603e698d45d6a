"""Label tables, as people and programs save them."""
