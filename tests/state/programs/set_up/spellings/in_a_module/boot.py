import lib

lib.set_mode(2)
VERSION = 1
