"""The program that runs in a sandbox. `checking.py` joins these files into one, so they share a
namespace, and may use only the standard library of Python 3.10."""
