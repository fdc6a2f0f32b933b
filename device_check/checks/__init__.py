"""The checks, one group to a module. `device_check.catalogue` lists them."""
