"""Equinox models as NNX modules. Equinox is imported only once a user has passed one."""
