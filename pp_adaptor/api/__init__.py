"""This package does the work of each command. `pp_adaptor` exports the part that is public."""
