"""Ray instances on this machine, bound to loopback."""
