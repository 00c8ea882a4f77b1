"""The last stage: the result tables, and the folder that holds them."""
