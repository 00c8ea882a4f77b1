"""Results in words, tables and pictures, made from the result tables alone."""
