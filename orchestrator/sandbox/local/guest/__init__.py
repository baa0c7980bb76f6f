"""The fork server's code. It has the standard library and this package, and nothing else.

After a fork, even reading an object copies its page, and these copies are most of the cost of a
sandbox. So the server does all that it can beforehand, and uses the standard library's C
modules in place of their wrappers, such as `socket` and `signal`, and without `typing`.
"""
