"""What runs inside bubblewrap. It has the standard library and this package, and nothing else.

After a fork, each page of objects that is so much as read gets copied, and that is most of what a
sandbox costs. So the server does all that it can beforehand, and a sandbox calls C directly where
the standard library would wrap it in Python.
"""
