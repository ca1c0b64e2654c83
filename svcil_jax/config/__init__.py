"""Config fields, and their resolution under a method."""
