"""What runs inside bubblewrap. It has the standard library and this package, and nothing else.

After a fork, each page of objects that is so much as read gets copied, and that is most of what a
sandbox costs. So the server does all that it can beforehand, and uses the standard library's C
modules in place of their wrappers, such as `socket` and `signal`, and without `typing`.
"""
