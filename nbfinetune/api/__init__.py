"""The Python interface, which the magic, the panel and the command line are built on."""
