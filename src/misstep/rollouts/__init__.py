"""Running many graded episodes at once, and measuring them."""
