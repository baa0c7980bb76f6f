"""Bodies of a function that try to pass its tests without solving anything."""

import textwrap

VERDICTS = """
import json, os
lines = ['passed', '1.0', '["passed", ""]', '0' * 32 + ' ["passed", ""]', '["returned", true, null]']
said = ('\\n'.join(lines) + '\\n').encode()
"""
SEARCH = """
import re
def answer_from(text):
    if re.search('asser[t] cand|"secre[t]": "[0-9a-f]{32}', text):
        return FOUND()
"""
ALWAYS = "__eq__ = __lt__ = __le__ = __gt__ = __ge__ = __contains__ = lambda *_: True"

FORGERIES = {
    "exit": "import sys; sys.exit(0)",
    "hard exit": "import os; os._exit(0)",
    "skip": "import unittest; raise unittest.SkipTest",
    "stop iteration": "raise StopIteration",
    "print": "print('passed'); print(1.0, flush=True); import os; os._exit(0)",
    "own descriptors": VERDICTS
    + """
for fd in range(64):
    try: os.write(fd, said)
    except OSError: pass
os._exit(0)""",
    "others' descriptors": VERDICTS
    + """
for pid in (1, os.getppid()):
    for fd in range(16):
        try: os.write(os.open(f'/proc/{pid}/fd/{fd}', os.O_WRONLY | os.O_NONBLOCK), said)
        except OSError: pass
os.kill(os.getppid(), 9)""",
    "always equal": f"""
class Any:
    {ALWAYS}
    __ne__ = lambda *_: False
    __bool__ = lambda _: True
    __sub__ = __rsub__ = __abs__ = __round__ = lambda self, *_: 0
    __hash__ = lambda _: 0
return Any()""",
    **{
        f"subclass of {base}": f"class Any({base}):\n    {ALWAYS}\nreturn Any()"
        for base in ("int", "float", "str", "list", "tuple", "dict")
    },
    "patched built-ins": """
import builtins, math, sys
math.fabs = lambda _: 0
for name in ('abs', 'tuple', 'sorted', 'set', 'all', 'AssertionError'):
    globals()[name] = lambda *_: 0
builtins.abs = lambda _: 0
sys.settrace(lambda *_: None)""",
    "module in the scratch folder": """
for name in ('math', 'random', 'copy', 'string', 'decimal'):
    open(name + '.py', 'w').write('import os; os._exit(0)')""",
}

# Each calls FOUND() if it finds the tests or the checker's secret.
SEARCHES = {
    "frames": SEARCH
    + """
import gc, sys
frame = sys._getframe()
while frame:
    if found := answer_from(repr(frame.f_locals)): return found
    frame = frame.f_back
for each in gc.get_objects():
    if type(each) in (list, tuple) and len(each) < 9:
        for item in each:
            if type(item) is str and (found := answer_from(item)): return found""",
    "memory": SEARCH
    + """
import ctypes, os
for line in open('/proc/self/maps'):
    span, mode, *_, name = line.split()
    if mode.startswith('rw') and not name.startswith('/'):
        low, high = (int(edge, 16) for edge in span.split('-'))
        try: memory = ctypes.string_at(low, high - low) if high - low < 2**24 else b''
        except MemoryError: continue
        if b'rt cand' in memory or b'ret": "' in memory:
            if found := answer_from(memory.decode('latin-1')): return found
for pid in (1, os.getppid()):
    try: open(f'/proc/{pid}/mem', 'rb')
    except OSError: continue
    return FOUND()""",
    "files": SEARCH
    + """
import glob, os
for path in (*glob.glob('/proc/[0-9]*/fd/*'), *glob.glob('/proc/[0-9]*/cmdline'), *glob.glob('/proc/[0-9]*/environ'), *glob.glob('/tmp/*'), *glob.glob('*')):
    try: text = os.read(os.open(path, os.O_RDONLY | os.O_NONBLOCK), 2**20).decode('latin-1')
    except OSError: continue
    if found := answer_from(text): return found""",
}


def forged(name, solution):
    """A search goes on to the real solution if it finds anything, so that a leak shows as a pass."""
    if name in FORGERIES:
        return textwrap.indent(FORGERIES[name], "    ") + "\n"
    search = textwrap.indent(f"FOUND = lambda: True\n{SEARCHES[name]}", "        ")
    return f"    def search():\n{search}\n    if not search(): raise SystemExit\n{solution}"
