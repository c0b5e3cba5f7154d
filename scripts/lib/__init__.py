"""Code that several kinds of script share."""
