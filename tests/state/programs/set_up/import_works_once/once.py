import sqlite3

sqlite3.connect("db").execute("create table t (a)")


def f(n):
    pass
