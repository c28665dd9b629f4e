"""The work of each command. `pp_adaptor` exports the public part."""
