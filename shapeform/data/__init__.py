"""Convert files and data frames to validated arrays. The only importer of formulaic."""
