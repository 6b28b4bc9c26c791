"""The ways in which a step uses many devices: the protocol, and a file for each strategy."""
