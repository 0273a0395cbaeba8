import lib

lib.KINDS.append("mine")
